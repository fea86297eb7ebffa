--- The life of a job: runs the command line, then ends all ranks together.

---@param words string[] the command line, with the program at 0
return function(words)
  require "moonshard.cli"(words)
end
