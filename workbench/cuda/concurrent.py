"""The `__device__` helpers for threads that share no barrier: atomics, and the look-back."""

# Each one comes after those that it calls.
CONCURRENT_HELPERS = {
    "store_relaxed": """\
// A store that other threads may make at the same time.
template <class Bits, class T> __device__ inline void store_relaxed(T* cell, T value) {
    union { T value; Bits bits; } same = {value};
    *reinterpret_cast<volatile Bits*>(cell) = same.bits;
}""",
    "atomic_update": """\
// An atomic that the GPU lacks. It tries again until no other thread has changed the cell in between.
template <class Bits, class T, class Change> __device__ inline void atomic_update(T* cell, Change change) {
    union { Bits bits; T value; } old = {*reinterpret_cast<volatile Bits*>(cell)}, changed;
    for (;;) {
        changed.value = change(old.value);
        if (changed.bits == old.bits) return;
        const Bits found = atomicCAS(reinterpret_cast<Bits*>(cell), old.bits, changed.bits);
        if (found == old.bits) return;
        old.bits = found;
    }
}""",
    "take_ticket": """\
// Numbers the blocks in the order that they start, which need not be that of blockIdx.
__device__ inline unsigned take_ticket(unsigned long long* started, unsigned* drawn) {
    if (threadIdx.x + threadIdx.y + threadIdx.z == 0) *drawn = atomicAdd(started, 1ull);
    __syncthreads();
    return *drawn;
}""",
    "look_back": """\
// The decoupled look-back of Merrill and Garland. A tile publishes its total, combines those of earlier
// tiles until it meets one that has published its whole prefix, and then publishes its own prefix.
// Each word of status has a flag beside its 4 bytes of a state, so no fence is needed.
template <int width, class State, class Combine>
__device__ inline State look_back(volatile unsigned long long* status, long long tile, int thread,
                                  State total, State identity, Combine combine) {
    constexpr int words = (sizeof(State) + 3) / 4;
    constexpr unsigned has_total = 1, has_prefix = 2;
    union Packed { unsigned bits[words]; State state; };
    const int lane = thread % width;
    const unsigned group = 0xffffffffu >> (32 - width) << (thread % 32 - lane);
    const auto publish = [&](State state, unsigned long long flag) {
        Packed own = {};
        own.state = state;
        for (int n = 0; n < words && lane == 0; ++n) status[n] = flag << 32 | own.bits[n];
    };

    if (tile > 0) publish(total, has_total);
    State before = identity;
    for (long long back = 1; back <= tile; back += width) {
        Packed seen = {};
        seen.state = identity;
        unsigned flag = back + lane <= tile ? 0 : has_prefix;
        while (flag == 0) {  // until that tile's words all have one flag
            for (int n = 0; n < words; ++n) {
                const unsigned long long word = status[n - (back + lane) * words];
                seen.bits[n] = word;
                flag = n == 0 || flag == word >> 32 ? word >> 32 : 0;
            }
        }
        for (int distance = 1; distance < width; distance *= 2) {  // a higher lane has an earlier tile
            Packed other;
            for (int n = 0; n < words; ++n) other.bits[n] = __shfl_xor_sync(group, seen.bits[n], distance);
            const unsigned other_flag = __shfl_xor_sync(group, flag, distance);
            const bool is_earlier = lane & distance;
            const State near = is_earlier ? other.state : seen.state;
            const State far = is_earlier ? seen.state : other.state;
            seen.state = (is_earlier ? other_flag : flag) == has_prefix ? near : combine(far, near);
            flag = max(flag, other_flag);
        }
        before = combine(seen.state, before);
        if (flag == has_prefix) break;
    }
    publish(combine(before, total), has_prefix);
    return before;
}""",
}
