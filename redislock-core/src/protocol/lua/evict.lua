-- The evict operation, also of locks in other formats.

-- Redisson's locks have one field `<uuid>:<thread>` for each holder, and possibly `mode`.
local function is_redisson_lock(key)
  local field_count = call_if_type_matches('HLEN', key)
  if not field_count or field_count > MAX_ENTRIES then return false end
  local has_holder = false
  for _, field in ipairs(call('HKEYS', key)) do
    if field ~= MODE_FIELD then
      if not match(field, '^%x+%-%x+%-%x+%-%x+%-%x+:%-?[0-9]+') then return false end
      has_holder = true
    end
  end
  return has_holder
end

-- Removes the matching holders from an `RL1` value. Its waiters find the change by polling.
local function evict_rl1_holders(lock, value, token)
  local lines, has_evicted, has_holders = {RL1_TAG}, false, false
  for line in string.gmatch(value, '\n[^\n]*') do
    local id, state, holder_token, expiry = match(line, '^\n(%S+) %S+ (%S) (%S+) %S+ ([0-9]+)$')
    local is_holder = (state == HELD or state == RESERVED or state == KEPT) and (expiry == '0' or expiry + 0 > now)
    if is_holder and (not token or token == holder_token) then
      add_push(lock, id, PUSH_EVICTED)
      has_evicted = true
    else
      lines[#lines + 1], has_holders = line, has_holders or is_holder
    end
  end
  if not has_evicted then return ABSENT end
  if has_holders then call('SET', lock.key, table.concat(lines), 'KEEPTTL') else call('DEL', lock.key) end
end

local function evict_foreign_lock(lock, token)
  local value, ttl = call_if_type_matches('GET', lock.key), call('PTTL', lock.key)
  if value and match(value, '^' .. RL1_TAG .. '\n') then return evict_rl1_holders(lock, value, token) end
  if ttl == -2 then return ABSENT end
  if ttl < 0 or not (value or is_redisson_lock(lock.key)) then return NOT_A_LOCK end
  if token and token ~= '0' then return ABSENT end
  call('DEL', lock.key)
  if not value then interop.publish_redisson_unlock(lock.key) end
end

-- The index is built once for all evictions of a call.
local function find_holders_by_token(lock, token)
  if not lock.holders_by_token then
    lock.holders_by_token = {}
    for _, holder in ipairs(list_holders(lock)) do
      lock.holders_by_token[holder.token] = lock.holders_by_token[holder.token] or {}
      table.insert(lock.holders_by_token[holder.token], holder)
    end
  end
  return lock.holders_by_token[token] or {}
end

local function evict(lock, operation)
  if lock.is_foreign then return evict_foreign_lock(lock, operation.token) end
  local has_evicted = false
  for _, holder in ipairs(operation.token and find_holders_by_token(lock, operation.token) or list_holders(lock)) do
    if get_entry(lock, holder.id) then
      evict_holder(lock, holder)
      has_evicted = true
    end
  end
  if not has_evicted then return ABSENT end
end

lock_operation = evict
