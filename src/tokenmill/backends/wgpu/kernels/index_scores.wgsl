// Scores each of the token's blocks for the indexer. A thread takes one key at a time.

fn score_of(token: u32, record: u32) -> f32 {
    var score = 0.0;
    for (var head = 0u; head < own.heads; head++) {
        var product = 0.0;
        for (var pair = 0u; pair < KEY_PAIRS; pair++) {
            let at = head * HEAD_SIZE + 2 * pair;
            let second = select(0.0, queries(token, at + 1), 2 * pair + 1 < HEAD_SIZE);
            product += dot(vec2f(queries(token, at), second), unpack2x16float(cache_data[record + pair]));
        }
        score += at_least(product, 0.0) * select(1.0, head_weights(token, head), HAS_HEAD_WEIGHTS);
    }
    return score;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let token = first_row() + id.y;
    let blocks = u32(of_token(PLACE, token) + 1) / own.stride;
    if blocks <= own.top_k {
        return;
    }
    for (var block = id.x; block < blocks; block += 64 * groups.x) {
        let place = i32((block + 1) * own.stride) - 1;
        set_out(token, block, score_of(token, record_of(token, 0, place)));
    }
}
