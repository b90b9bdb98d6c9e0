-- Cooperation with other libraries that use the same keys.

local function publish_redisson_unlock(key)
  local channel = 'redisson_lock__channel:' .. (match(key, '{') and key or '{' .. key .. '}')
  try_call('PUBLISH', channel, '0')
  try_call('SPUBLISH', channel, '0')
end

-- Under `interop`, records a release in the companion key and announces it to Redisson.
local function announce_release(lock)
  call('SET', lock.companion_key, '', 'PX', format_integer(YIELD_WINDOW_MS))
  if options.interop == INTEROP_REDISSON then publish_redisson_unlock(lock.key) end
end

-- Under `interop`, returns how long a waiting call must leave a just released key free. The windows
-- follow the server's clock, so all clients leave the same ones to peers that poll.
local function get_yield_delay(lock)
  local delay = YIELD_WINDOW_MS - now % YIELD_PERIOD_MS
  return options.queues and delay > 0 and call('EXISTS', lock.companion_key) == 1 and delay
end

interop = {
  publish_redisson_unlock = publish_redisson_unlock, announce_release = announce_release,
  get_yield_delay = get_yield_delay,
}
