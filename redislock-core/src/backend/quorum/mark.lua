-- Applies the step ARGV[1] to a member's quorum mark (KEYS[1]), and returns the mark and the time.
-- KEYS[2] identifies the server process that wrote the mark, and ARGV[2] is the current run_id.
--   identify  invalidates the mark of an earlier process; ARGV[3] is the uptime, if known
--   read      changes nothing
--   found     marks a member without a mark as "founding"
--   admit     lets a founding member vote
--   exclude   lets a member without a valid mark vote ARGV[3] ms after it lost its data
--   shorten   lets the member vote in at most ARGV[3] ms, if its mark is still ARGV[4]
local step, run_id, duration, time = ARGV[1], ARGV[2], tonumber(ARGV[3]), redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local stored_mark, stored_run = redis.call('GET', KEYS[1]) or '', redis.call('GET', KEYS[2])
local ready_at, longest_ttl = tonumber(string.match(stored_mark, '^(%d+) ')), string.match(stored_mark, ' (%d+)$')
local lost_at = stored_mark == '' and now or string.match(stored_mark, '^restarted:(%d+)')
local mark, run = stored_mark, stored_run or run_id

if step == 'identify' then
  local started_at = now - (duration or 0)
  -- Without a run_id the start time identifies the process. The uptime is exact to a second.
  if run_id ~= '' then run = run_id
  elseif duration and started_at > (tonumber(run) or 0) + 2000 then run = string.format('%.0f', started_at) end
  -- A server that restarts from a snapshot keeps its mark and loses its latest votes.
  if longest_ttl and run ~= (stored_run or '') then
    mark = string.format('restarted:%.0f %s', math.max(started_at, (ready_at or 0) - longest_ttl), longest_ttl)
  end
elseif step == 'found' and mark == '' then mark = 'founding'
elseif step == 'admit' and mark == 'founding' then mark = '0 0'
elseif step == 'exclude' and lost_at then mark = string.format('%.0f %.0f', lost_at + duration, duration)
elseif step == 'shorten' and mark == ARGV[4] then
  mark = string.format('%.0f %s', math.min(ready_at, now + duration), longest_ttl)
end

if mark ~= stored_mark then redis.call('SET', KEYS[1], mark) end
if run ~= (stored_run or '') then redis.call('SET', KEYS[2], run) end
return {mark, now}
