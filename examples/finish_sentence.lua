-- A reward for `moonshard grpo`: 1 if the completion is a word or a few, and then a full stop.
return function(text) return text:find "^ %a[%a ]*%." and 1 or 0 end
