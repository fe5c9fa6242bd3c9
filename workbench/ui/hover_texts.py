"""The tooltips that explain each reported figure. They agree with notebooks/glossary.md."""

HOVER_TEXTS = {
    "predicted time": "How long one run of the kernel should take, by the cost model. Nothing ran on a GPU. "
    "It rests on estimated registers, as the times in History and Tune do.",
    "measured time": "How long one run of the kernel took on the GPU, starting from a cold cache.",
    "against pinned": "This schedule's time against that of the pinned one. The Compare tab has both.",
    "launches": "A launch starts one CUDA function on the GPU. Each waits for the one before, and costs a "
    "few microseconds to start.",
    "blocks": "A block is a group of threads that run on one multiprocessor, and can share memory and wait "
    "for each other. This is how many blocks are launched, along x, y and z.",
    "threads": "A thread runs the kernel's code once. This is how many each block has, along x, y and z. "
    "They run in warps: groups of 32 that take each step together.",
    "requests": "A request is one warp (32 threads) making one load or store. Wider accesses need fewer.",
    "sectors": "Global memory moves in sectors of 32 bytes, however few of those bytes are wanted. "
    "Fewer is better.",
    "bytes used": "Global memory moves in sectors of 32 bytes. This is the share of the moved bytes that "
    "threads asked for. It is 100% when neighbouring threads touch neighbouring elements.",
    "bank conflicts": "Shared memory has 32 banks, each of which serves one 4-byte word in a wavefront. "
    "Each further word that a warp wants from one bank takes one more wavefront: a conflict. 0 is best.",
    "joined": "The compiler is likely to join neighbouring accesses into one wide one, which has fewer.",
    "atomics": "Atomics on one address take turns. This is the most threads of a warp that share an address, "
    "on average. Adding up within the warp or the block first leaves fewer.",
    "atomic requests": "An atomic reads, changes and writes a cell in one step, so that no update is lost. "
    "This counts one for each warp that makes one. Those on shared memory are far cheaper.",
    "constant memory": "Constant memory serves one address at a time, to any number of threads. Each further "
    "address that a warp wants takes one more turn.",
    "local memory": "A thread's array goes to local memory if its index is not known when compiling. That is "
    "as slow as global memory, and far slower than registers.",
    "divergence": "Where a warp's threads take different ways, the warp runs one way and then the other.",
    "shared memory": "Fast memory on the multiprocessor, which the threads of one block share. The more a "
    "block takes, the fewer blocks fit at once.",
    "occupancy": "A multiprocessor is one of the GPU's cores. This is the share of its places for warps "
    "(groups of 32 threads) that this kernel fills, given enough blocks. While one warp waits for memory, "
    "another can run.",
    "registers": "A thread's own storage, and the fastest. The more each thread needs, the fewer threads fit "
    "on a multiprocessor. The count is estimated until NVRTC, NVIDIA's compiler, has given its own.",
    "spills": "What does not fit in a thread's registers is spilled: kept in local memory, which is slow.",
    "bottleneck": "The part of the GPU that the cost model expects to be busy for longest.",
    "roofline": "The roof is the most speed that the GPU's memory and arithmetic allow this program.",
    "sampled": "≈ marks an estimate, scaled up from a sample of the blocks and loop iterations.",
    "rare": "This access runs so seldom that its cost hardly counts.",
}


def hover_text(*terms: str) -> str:
    """The hover text for these terms. An empty one is skipped."""
    return "\n\n".join(HOVER_TEXTS[term] for term in terms if term)
