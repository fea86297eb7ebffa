---@meta _
--- For editors, and never run: the members of `ms` that init.lua loads on first use.

---@class moonshard
local ms = {}

ms.args = require "moonshard.args"
ms.average = require("moonshard.source").average
ms.chat = require "moonshard.chat"
ms.data = require("moonshard.data").new
ms.lr = require "moonshard.lr"
ms.model = require("moonshard.model").new
ms.models = require "moonshard.models"
ms.open = require("moonshard.source").open
ms.ops = require "moonshard.ops"
ms.optim = require "moonshard.optim"
ms.refit = require "moonshard.model.refit"
ms.require_version = require("moonshard.version").require
ms.run = require("moonshard.run").new
ms.unit = require("moonshard.model.trace").unit
ms.write = require("moonshard.source").write

return ms
