// A workgroup lists a token's best blocks in rising order. It finds the lowest score that is taken
// bit by bit. Each thread has a run of the blocks, and writes after those of the threads before it.

var<workgroup> counts: array<vec2u, 64>;

// With too few blocks to choose among, they have no scores, and all tie.
fn key_of(token: u32, block: u32, blocks: u32) -> u32 {
    return select(0u, rank_key(scores(token, block)), blocks > own.top_k);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = first_row() + id.y;
    let places = u32(of_token(PLACE, token) + 1);
    let blocks = places / own.stride;
    let taken = min(blocks, own.top_k);
    let run = (blocks + 63) / 64;
    let first = thread * run;
    let stop = min(first + run, blocks);

    var lowest = 0u;
    for (var bit = select(0u, 0x80000000u, blocks > taken); bit > 0; bit /= 2) {
        var count = 0.0;
        for (var block = first; block < stop; block++) {
            count += f32(key_of(token, block, blocks) >= (lowest | bit));
        }
        lowest |= select(0u, bit, sum_of(thread, count) >= f32(taken));
    }

    // The counts of higher scores, and of ties.
    var mine = vec2u(0);
    for (var block = first; block < stop; block++) {
        let key = key_of(token, block, blocks);
        mine += vec2u(u32(key > lowest), u32(key == lowest));
    }
    counts[thread] = mine;
    workgroupBarrier();
    var before = vec2u(0);
    var ties_taken = taken;
    for (var other = 0u; other < 64; other++) {
        before += select(vec2u(0), counts[other], other < thread);
        ties_taken -= counts[other].x;
    }

    let each = select(1u, own.stride, LISTS_BLOCKS);
    for (var block = first; block < stop; block++) {
        let key = key_of(token, block, blocks);
        if key > lowest || (key == lowest && before.y < ties_taken) {
            let column = (before.x + min(before.y, ties_taken)) * each;
            for (var n = 0u; n < each; n++) {
                set_out(token, column + n, i32((block + 1) * own.stride - each + n));
            }
        }
        before += vec2u(u32(key > lowest), u32(key == lowest));
    }
    for (var column = taken * each + thread; column < own.width; column += 64) {
        let unfinished = blocks * own.stride + column - taken * each;
        set_out(token, column, select(-1, i32(unfinished), LISTS_BLOCKS && unfinished < places));
    }
}
