-- The words of a finetune job on a sample model.
local harness = require "support.harness"

-- The run that the samples' expected.json records. Later words overrule earlier ones.
return function(sample, out, ...)
  return {
    "finetune", "--from", harness.samples .. "/" .. sample, "--data", harness.samples .. "/tokens.npy", "--out", out,
    "--steps", 8, "--seq", 16, "--batch", 12, "--lr", 1e-3, "--warmup", 0, "--schedule", "constant",
    "--weight-decay", 0.01, "--no-shuffle", "--precision", "fp32", ...,
  }
end
