-- Runs in front of the script and replaces `redis`, so that a test controls the clock. It emulates
-- TTLs and pub/sub in keys that start with `~`, and counts commands.
local redis = (function(real)
  local now_us = real.call('GET', '~now')
  local now = math.floor(now_us / 1000)
  local emulated, denied_command = {}, real.call('GET', '~denied_command')

  local function clear_ttls(key)
    real.call('HDEL', '~ttl', key)
    real.call('DEL', '~ttl:' .. key)
  end

  local function get_expiry(ttl)
    assert(string.match(ttl, '^[1-9][0-9]*$'), 'invalid TTL ' .. ttl)
    return string.format('%.0f', now + ttl)
  end

  for _, key in ipairs(KEYS) do
    if (tonumber(real.call('HGET', '~ttl', key)) or math.huge) <= now then real.call('DEL', key) end
    for _, field in ipairs(real.call('ZRANGEBYSCORE', '~ttl:' .. key, 0, string.format('%.0f', now))) do
      real.call('HDEL', key, field)
      real.call('ZREM', '~ttl:' .. key, field)
    end
    if real.call('EXISTS', key) == 0 then clear_ttls(key) end
  end

  function emulated.TIME()
    return {string.sub(now_us, 1, -7), tostring(string.sub(now_us, -6) + 0)}
  end

  function emulated.PEXPIRE(key, ttl)
    if real.call('EXISTS', key) == 0 then return 0 end
    real.call('HSET', '~ttl', key, get_expiry(ttl))
    return 1
  end

  function emulated.PERSIST(key)
    return real.call('HDEL', '~ttl', key)
  end

  -- Before Redis 7.2 the clock advances during a script, here by `~pause_us`.
  function emulated.PTTL(key)
    now_us = string.format('%.0f', now_us + (real.call('GETDEL', '~pause_us') or 0))
    now = math.floor(now_us / 1000)
    if real.call('EXISTS', key) == 0 then return -2 end
    return (real.call('HGET', '~ttl', key) or now - 1) - now
  end

  function emulated.HPEXPIRE(key, ttl, _, _, ...)
    local results = {}
    for index, field in ipairs({...}) do
      results[index] = real.call('HEXISTS', key, field) == 1 and 1 or -2
      if results[index] == 1 then real.call('ZADD', '~ttl:' .. key, get_expiry(ttl), field) end
    end
    return results
  end

  function emulated.HPTTL(key, _, _, field)
    return {(real.call('ZSCORE', '~ttl:' .. key, field) or now - 1) - now}
  end

  function emulated.PUBLISH(channel, message)
    return real.call('RPUSH', '~pushes', channel .. ' ' .. message)
  end

  function emulated.PUBSUB(_, channel)
    return {channel, 1 - real.call('SISMEMBER', '~unsubscribed', channel)}
  end

  local function wrap(execute)
    return function(command, ...)
      real.call('INCR', '~command_count')
      if command == denied_command then return execute('DENIED') end
      if emulated[command] then return emulated[command](...) end
      local arguments = {...}
      for _, key in ipairs(command == 'DEL' and arguments or {}) do clear_ttls(key) end
      local step = (command == 'HSET' and 2) or (command == 'HDEL' and 1)
      for index = 2, step and #arguments or 0, step or 1 do
        real.call('ZREM', '~ttl:' .. arguments[1], arguments[index])
      end
      return execute(command, ...)
    end
  end

  return {call = wrap(real.call), pcall = wrap(real.pcall)}
end)(redis)
