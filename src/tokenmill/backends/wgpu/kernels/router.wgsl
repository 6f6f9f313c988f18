// A workgroup routes one row. An expert's rank is the count of those that beat it.

const GROUP_SIZE = EXPERTS / GROUPS;

var<workgroup> scores: array<f32, EXPERTS>;
var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> group_keys: array<u32, GROUPS>;
var<workgroup> picked: array<u32, TOP_K>;

fn beats(key: u32, index: u32, other_key: u32, other_index: u32) -> bool {
    return key > other_key || (key == other_key && index < other_index);
}

fn rank_among(expert: u32, first: u32, stop: u32) -> u32 {
    var rank = 0u;
    for (var other = first; other < stop; other++) {
        rank += u32(beats(keys[other], other, keys[expert], expert));
    }
    return rank;
}

fn score_experts(row: u32, thread: u32) {
    var highest = -3e38;
    var mass = 0.0;
    if SCORING == SOFTMAX {
        for (var expert = thread; expert < EXPERTS; expert += 64) {
            highest = max(highest, logits(row, expert));
        }
        highest = highest_of(thread, highest);
        for (var expert = thread; expert < EXPERTS; expert += 64) {
            mass += exp(logits(row, expert) - highest);
        }
        mass = sum_of(thread, mass);
    }
    for (var expert = thread; expert < EXPERTS; expert += 64) {
        let logit = logits(row, expert);
        switch i32(SCORING) {
            case SOFTMAX: { scores[expert] = exp(logit - highest) / mass; }
            case SIGMOID: { scores[expert] = logistic(logit); }
            default: { scores[expert] = sqrt(softplus(logit)); }
        }
        keys[expert] = rank_key(scores[expert] + bias(0, expert));
    }
    workgroupBarrier();
}

fn drop_groups(thread: u32) {
    for (var group = thread; group < GROUPS; group += 64) {
        let first = group * GROUP_SIZE;
        var total = 0.0;
        for (var expert = first; expert < first + GROUP_SIZE; expert++) {
            if rank_among(expert, first, first + GROUP_SIZE) < own.group_top_k {
                total += scores[expert] + bias(0, expert);
            }
        }
        group_keys[group] = rank_key(total);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += 64) {
        let group = expert / GROUP_SIZE;
        var rank = 0u;
        for (var other = 0u; other < GROUPS; other++) {
            rank += u32(beats(group_keys[other], other, group_keys[group], group));
        }
        if rank >= own.top_groups {
            keys[expert] = 0u;
        }
    }
    workgroupBarrier();
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = first_row() + id.y;
    score_experts(row, thread);
    if GROUPS > 1 {
        drop_groups(thread);
    }
    if HAS_CHOSEN {
        for (var n = thread; n < TOP_K; n += 64) {
            picked[n] = min(u32(chosen(row, n)), EXPERTS - 1);
        }
    } else {
        for (var expert = thread; expert < EXPERTS; expert += 64) {
            let rank = rank_among(expert, 0, EXPERTS);
            if rank < TOP_K {
                picked[rank] = expert;
            }
        }
    }
    workgroupBarrier();
    var total = 0.0;
    for (var n = 0u; n < TOP_K; n++) {
        total += scores[picked[n]];
    }
    for (var n = thread; n < TOP_K; n += 64) {
        var weight = scores[picked[n]];
        if NORMALIZES {
            weight /= total + own.epsilon;
        }
        if HAS_EXPERT_SCALES {
            weight *= expert_scales(0, picked[n]);
        }
        set_ids(row, n, i32(picked[n]));
        set_weights(row, n, weight * own.scale);
    }
}
