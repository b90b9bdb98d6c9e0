-- The timing rules of the wait queue.

-- Returns the poll interval of the waiter at `rank`, the lifetime of its entry, and the interval as
-- a multiple of the head's.
local function get_poll_timing(rank)
  local factor = 1 + math.floor(rank / POSITIONS_PER_INTERVAL)
  local interval = math.min(factor * POLL_INTERVAL_MS, MAX_POLL_INTERVAL_MS)
  return interval, INTERVALS_PER_ENTRY * interval + POLL_MARGIN_MS, factor
end

-- The client counts a pushed lease from its recorded acquire, which may be at most this old.
local function get_push_window(lease)
  return math.min(PUSH_WINDOW_MS, math.floor(lease / PUSH_WINDOW_DIVISOR))
end
