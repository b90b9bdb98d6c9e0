-- A lock's entries. Each is stored under its id, and an index field points to that id: `h<n>` for
-- the holders, which are dense from 1, and `w<n>` for the queue, which has gaps between `head` and
-- `tail`. Fields are read on demand and cached, and `save_lock` writes the changed ones. With field
-- TTLs an expired entry disappears with its index field, so any lookup may fail.

local function is_waiter(entry)
  return entry.state ~= HELD and entry.state ~= RESERVED and entry.state ~= KEPT
end

local function get_index_field(entry)
  return (is_waiter(entry) and WAITER_PREFIX or HOLDER_PREFIX) .. entry.index
end

-- `request` is the part of an entry that its client supplies.
local function create_entry(id, request, state, token, since, expiry, index)
  local permits, lease, attempt, caller_count, label = match(request, '^(%S+) (%S+) (%S+) (%S+) (.*)')
  return {
    id = id, state = state, token = token, since = since, expiry = expiry, index = index,
    permits = permits + 0, lease = lease + 0, attempt = attempt, caller_count = caller_count, label = label,
  }
end

-- The label is concatenated, because `format` stops at a NUL byte.
local function encode_request(entry)
  return format('%.0f %.0f %s %s ', entry.permits, entry.lease, entry.attempt, entry.caller_count) .. entry.label
end

local function encode_entry(entry)
  return format('%s %s %.0f %.0f %.0f ', entry.state, entry.token, entry.since, entry.expiry, entry.index)
    .. encode_request(entry)
end

local function get_entry(lock, id)
  if lock.fields[id] == nil then
    local value = lock.is_expanded and call('HGET', lock.key, id)
    local state, token, since, expiry, index, request = match(value or '', '^(%S) (%S+) (%S+) (%S+) (%S+) (.*)')
    lock.fields[id] = state and create_entry(id, request, state, token, since + 0, expiry + 0, index + 0) or false
  end
  return lock.fields[id]
end

local function get_indexed_entry(lock, field)
  if lock.fields[field] == nil then
    local id = lock.is_expanded and call('HGET', lock.key, field)
    lock.fields[field] = id and get_entry(lock, id) or false
  end
  return lock.fields[field]
end

local function get_holder(lock, index)
  return get_indexed_entry(lock, HOLDER_PREFIX .. index)
end

-- `entry` is false to delete the field.
local function set_field(lock, field, entry)
  lock.fields[field], lock.changed_fields[field], lock.is_changed = entry, true, true
end

-- Stores `entry`, at `new_index` if it is new or moves.
local function put_entry(lock, entry, new_index)
  entry.index = new_index or entry.index
  set_field(lock, entry.id, entry)
  local index_field = get_index_field(entry)
  lock.fields[index_field] = entry
  if new_index or lock.has_field_ttl then lock.changed_fields[index_field] = true end
end

-- A sweep reads every holder, so it is delayed in proportion to their number. That bounds its
-- share of the server's time.
local function schedule_sweep(lock, due_at)
  lock.sweep_at = min(lock.sweep_at, max(due_at, now + floor(lock.holder_count / SWEPT_HOLDERS_PER_MS)))
end

local function reset_summary(lock)
  lock.min_permits, lock.max_permits, lock.sweep_at, lock.holder_expiry = math.huge, 0, math.huge, 0
end

local function add_to_summary(lock, holder)
  lock.min_permits, lock.max_permits = min(lock.min_permits, holder.permits), max(lock.max_permits, holder.permits)
  lock.holder_expiry = max(lock.holder_expiry, holder.expiry)
  schedule_sweep(lock, holder.expiry)
end

-- Schedules a sweep if removing or shortening `holder` may leave the summary too strict.
local function invalidate_summary(lock, holder)
  local sets_key_ttl = holder.expiry >= lock.holder_expiry and lock.holder_count < SWEPT_HOLDERS_PER_MS
  if sets_key_ttl or lock.min_permits ~= lock.max_permits then schedule_sweep(lock, now) end
end

-- Stores a new or changed holder. A new one has no index.
local function put_holder(lock, holder)
  if holder.index then
    put_entry(lock, holder)
  else
    lock.holder_count = lock.holder_count + 1
    put_entry(lock, holder, lock.holder_count)
  end
  if lock.holder_count == 1 then reset_summary(lock) end
  add_to_summary(lock, holder)
end

-- Fills `index` with the last holder, which keeps the indexes dense.
local function remove_holder_index(lock, index)
  local last_holder = index < lock.holder_count and get_holder(lock, lock.holder_count)
  set_field(lock, HOLDER_PREFIX .. lock.holder_count, false)
  if last_holder then put_entry(lock, last_holder, index) else set_field(lock, HOLDER_PREFIX .. index, false) end
  lock.holder_count = lock.holder_count - 1
end

-- Stores a new or changed waiter. A new one has no index.
local function put_waiter(lock, waiter)
  if waiter.index then
    put_entry(lock, waiter)
  else
    lock.tail, lock.waiter_count = lock.tail + 1, lock.waiter_count + 1
    put_entry(lock, waiter, lock.tail)
  end
  lock.queue_expiry = max(lock.queue_expiry, waiter.expiry)
end

local function remove_entry(lock, entry)
  set_field(lock, entry.id, false)
  if is_waiter(entry) then
    set_field(lock, get_index_field(entry), false)
    lock.waiter_count = lock.waiter_count - 1
    if lock.waiter_count == 0 then lock.head = lock.tail + 1
    elseif entry.index == lock.head then lock.head = lock.head + 1 end
  else
    remove_holder_index(lock, entry.index)
    invalidate_summary(lock, entry)
  end
end

-- Returns the entry of `id`, unless it has expired, in which case it is removed.
local function get_live_entry(lock, id)
  local entry = get_entry(lock, id)
  if entry and entry.expiry <= now then remove_entry(lock, entry) end
  return lock.fields[id]
end

-- Returns the least queue index from `start` on that may be in use.
local function find_used_index(lock, start)
  local least = max(start, lock.stored_tail + 1)
  for _, field in ipairs(call('HKEYS', lock.key)) do
    local index = tonumber(match(field, '^' .. WAITER_PREFIX .. '([0-9]+)$'))
    if index and index >= start then least = min(least, index) end
  end
  return least
end

-- Returns the first waiter from `index` on. Listing the fields is cheaper than probing a gap that
-- is longer than the queue.
local function find_waiter(lock, index)
  local probe_count = 0
  while index <= lock.tail do
    local waiter = get_indexed_entry(lock, WAITER_PREFIX .. index)
    if waiter then return waiter end
    index, probe_count = index + 1, probe_count + 1
    if probe_count > lock.waiter_count + lock.holder_count then
      index, probe_count = find_used_index(lock, index), 0
    end
  end
end

local function get_first_waiter(lock)
  local waiter = find_waiter(lock, lock.head)
  local head = waiter and waiter.index or lock.tail + 1
  if head ~= lock.head then
    lock.head, lock.is_changed = head, true
    lock.waiter_count = min(lock.waiter_count, lock.tail + 1 - head)
  end
  return waiter
end

-- Whether a holder with `permits` may join `holder_count` holders. Readers have zero permits.
local function is_compatible(permits, holder_count, min_permits)
  return holder_count == 0 or (permits == 0 and min_permits == 0) or holder_count < min(permits, min_permits)
end

local function accepts_holder(lock, permits)
  return is_compatible(permits, lock.holder_count, lock.min_permits)
end

-- Queues a push, which is published once the lock is saved.
local function add_push(lock, id, kind, arguments)
  local client, acquisition = match(id, '^([^/]*)/?(.*)')
  lock.pushes[#lock.pushes + 1] = {options.prefix .. client, kind .. ' ' .. acquisition .. (arguments or '')}
end
