--- Chooses what the command line asks for, and runs it.

---@param words string[] the command line, with the program at 0
return function(words)
  _G.arg = table.move(words, 1, #words, 0, {})
  assert(loadfile(words[1]))(table.unpack(words, 2))
end
