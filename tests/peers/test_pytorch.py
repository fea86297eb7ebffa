"""PyTorch, Lightning and transformers go on from what moonshard wrote, to the losses in the samples' expected.json."""

import importlib.util
import json
import os
import sys
import zipfile

import host
import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

specification = importlib.util.spec_from_file_location("samples", host.SAMPLES / "make.py")
samples = sys.modules["samples"] = importlib.util.module_from_spec(specification)
specification.loader.exec_module(samples)

FIXTURES = host.ROOT / "tests/fixtures/pytorch"
EXPECTED = json.loads((host.SAMPLES / "expected.json").read_text())["llama"]["loss"]
LAST_TWO = pytest.approx(EXPECTED[6:], abs=1e-4)


@pytest.fixture(scope="module")
def continued(tmp_path_factory):
    """By sample: moonshard's checkpoint after it has taken PyTorch's run from update 4 to 6, on 3 ranks."""
    out, names = tmp_path_factory.mktemp("continued"), ["dcp-fsdp-tensor", "lightning.ckpt"]
    recipe = host.ROOT / "tests/peers/continue_run.lua"
    host.run(recipe, "--samples", host.SAMPLES, "--from", ",".join(names), "--out", out, ranks=3)
    for name in names:
        assert [line["loss"] for line in host.metrics(out / name)] == pytest.approx(EXPECTED[4:6], abs=1e-4)
    return {name: out / name / "step-00000006" for name in names}


def fresh():
    """The model before training, and an optimizer with other options, so that a load that does nothing shows."""
    model = samples.read_model(host.SAMPLES / "llama")
    return model, lambda: torch.optim.AdamW(model.parameters(), lr=1.0, betas=(0.1, 0.2))


def last_two_losses(model, optimizer):
    losses = []
    for batch in samples.batches(host.SAMPLES)[6:]:
        loss = samples.loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def resume_with_fsdp(rank, ranks, store, folders):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    for folder in folders:
        model, make_optimizer = fresh()
        for unit in [*model.model.layers, model]:
            fully_shard(unit, mesh=mesh)
        optimizer = make_optimizer()
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": 0}
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert state["step"] == 6
        assert last_two_losses(model, optimizer) == LAST_TWO, folder
    dist.destroy_process_group()


def test_fsdp2_goes_on_from_dcp_on_another_rank_count(continued, tmp_path):
    source, like, plain = continued["dcp-fsdp-tensor"], tmp_path / "like", tmp_path / "plain"
    host.run("convert", source, like, "--to", "dcp", "--like", host.SAMPLES / "dcp-fsdp-tensor", ranks=3)
    host.run("convert", source, plain, "--to", "dcp")
    torch.multiprocessing.spawn(resume_with_fsdp, (2, tmp_path / "store", [like, plain]), 2)


@pytest.mark.parametrize("mmap", [False, True])
def test_an_optimizer_goes_on_from_one_file_loaded_with_weights_only(continued, tmp_path, mmap):
    host.run("convert", continued["dcp-fsdp-tensor"], tmp_path / "run.pt", "--to", "torch")
    assert zipfile.ZipFile(tmp_path / "run.pt").testzip() is None
    state = torch.load(tmp_path / "run.pt", weights_only=True, mmap=mmap)
    model, make_optimizer = fresh()
    optimizer = make_optimizer()
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert state["step"] == 6
    assert last_two_losses(model, optimizer) == LAST_TWO


def test_lightning_goes_on_from_a_file_like_its_own(continued, tmp_path):
    path, seen = tmp_path / "back.ckpt", []
    host.run("convert", continued["lightning.ckpt"], path, "--to", "torch", "--like", host.SAMPLES / "lightning.ckpt")

    class Module(samples.Module):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            seen.append(((self.global_step, index), loss.item()))
            return loss

    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(max_steps=8, gradient_clip_val=1.0, accelerator="cpu", **quiet)
    # Lightning starts a plain loader from its beginning, wherever the checkpoint was.
    batches = torch.utils.data.DataLoader(samples.batches(host.SAMPLES).roll(-6, 0), batch_size=None)
    trainer.fit(Module(fresh()[0]), batches, ckpt_path=path)
    assert [step for step, _ in seen] == [(6, 6), (7, 7)]
    assert [loss for _, loss in seen] == LAST_TWO


def test_lightning_consolidates_a_folder_like_its_own(continued, tmp_path):
    from lightning.fabric.utilities.load import _load_distributed_checkpoint

    like = host.SAMPLES / "lightning-sharded.ckpt"
    host.run("convert", continued["lightning.ckpt"], tmp_path / "back", "--to", "dcp", "--like", like, ranks=2)
    ours, original = _load_distributed_checkpoint(tmp_path / "back"), _load_distributed_checkpoint(like)
    assert ours.keys() == original.keys() and ours["global_step"] == 6
    assert ours["state_dict"].keys() == original["state_dict"].keys()
    assert ours["optimizer_0"]["param_groups"] == original["optimizer_0"]["param_groups"]
    assert ours["optimizer_0"]["state"]["net.lm_head.weight"]["step"] == 6


def test_transformers_loads_what_was_converted(tmp_path):
    source, config = host.SAMPLES / "lightning-sharded.ckpt", host.SAMPLES / "llama"
    host.run("convert", source, tmp_path / "hf", "--to", "hf", "--config", config, "--strip-prefix", "net", ranks=2)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/config.json").write_text((config / "config.json").read_text())
    host.run("convert", tmp_path / "hf", tmp_path / "bin/pytorch_model.bin", "--to", "torch")
    for folder in "hf", "bin":
        loss = samples.loss_of(training.load(tmp_path / folder), samples.batches(host.SAMPLES)[4])
        assert loss.item() == pytest.approx(EXPECTED[4], abs=1e-4)


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(*(t.detach().flatten().clone().view(torch.uint8) for t in (ours, theirs)))
    else:
        assert ours == theirs


@pytest.mark.parametrize("name", ["dtypes.pt", "views.pt"])
@pytest.mark.parametrize("target", ["torch", "dcp"])
def test_pytorch_reads_every_dtype_and_view_after_a_trip_through_native(tmp_path, name, target):
    host.run("convert", FIXTURES / name, tmp_path / "native", "--to", "native")
    host.run("convert", tmp_path / "native", tmp_path / target, "--to", target)
    if target == "dcp":
        dcp_to_torch_save(tmp_path / "dcp", tmp_path / "torch")
    assert_same(torch.load(tmp_path / "torch", weights_only=True), torch.load(FIXTURES / name, weights_only=False))


def test_objects_of_unknown_classes_come_back_whole(tmp_path):
    host.run("convert", FIXTURES / "objects.pt", tmp_path / "native", "--to", "native")
    host.run("convert", tmp_path / "native", tmp_path / "back.pt", "--to", "torch", "--like", FIXTURES / "objects.pt")
    ours, theirs = (torch.load(path, weights_only=False) for path in (tmp_path / "back.pt", FIXTURES / "objects.pt"))
    config = ours.pop("config")
    assert config.itself is config and config.table.tolist() == [0, 1, 2]
    assert (config.sizes, config.big, config.raw) == ({3, 5}, 2**80, b"\x00\xff")
    assert_same(ours, {key: value for key, value in theirs.items() if key != "config"})
