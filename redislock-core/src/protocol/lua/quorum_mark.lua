-- Returns a rejection code and its detail if this quorum member must not vote at `now`. Otherwise
-- records `ttl` in the mark, which has the time from which it may vote and the longest TTL granted,
-- and returns nil and that time.
local function check_quorum_mark(mark_key, now, ttl)
  local ready_at, longest_ttl = string.match(redis.call('GET', mark_key) or '', '^([0-9]+) ([0-9]+)')
  if not ready_at then return MISSING_MARK end
  if now < ready_at + 0 then return EXCLUDED, ready_at - now end
  if ttl > longest_ttl + 0 then redis.call('SET', mark_key, string.format('%s %.0f', ready_at, ttl)) end
  return nil, ready_at
end
