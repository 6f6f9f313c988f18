// A workgroup has 16 columns of one head's state. Four threads share a column, each with every
// fourth key, so that the state stays in registers. ir/ops/recurrence.py gives the rules.
// For RWKV-7, `strength` has the removal in its second half. Mamba-2's bonus is added afterwards.

var<workgroup> shares: array<f32, 64>;

fn column_of(lane: Lane) -> u32 {
    return lane.group * 16 + lane.thread % 16;
}

fn key_of(lane: Lane, cell: u32) -> u32 {
    return cell * 4 + lane.thread / 16;
}

fn cell_index(lane: Lane, cell: u32) -> u32 {
    let key = key_of(lane, cell);
    let index = (lane.head * KEY_SIZE + key) * own.value_size + column_of(lane);
    return select(NO_CELL, index, key < KEY_SIZE && column_of(lane) < own.value_size);
}

// Every thread must call this.
fn column_sum(lane: Lane, share: f32) -> f32 {
    workgroupBarrier();
    shares[lane.thread] = share;
    workgroupBarrier();
    let at = lane.thread % 16;
    return (shares[at] + shares[at + 16]) + (shares[at + 32] + shares[at + 48]);
}

fn advance(lane: Lane, token: u32) {
    let keys_start = lane.head / own.heads_a_group * KEY_SIZE;
    let column = lane.head * own.value_size + min(column_of(lane), own.value_size - 1);
    let value = values(token, column);

    // What the state answers to the key, or to the removal, before it is updated.
    var answer = 0.0;
    if RULE == DELTA || RULE == RWKV7 {
        for (var cell = 0u; cell < CELLS; cell++) {
            let at = keys_start + key_of(lane, cell);
            if key_of(lane, cell) < KEY_SIZE {
                answer += cells[cell] * select(keys(token, at), strength(token, own.keys + at), RULE == RWKV7);
            }
        }
        answer = column_sum(lane, answer);
    }

    var total = 0.0;
    for (var cell = 0u; cell < CELLS; cell++) {
        if key_of(lane, cell) < KEY_SIZE {
            let at = keys_start + key_of(lane, cell);
            let gate = select(lane.head, at, RULE == RWKV6 || RULE == RWKV7);
            let key = keys(token, at);
            let fading = decay(token, gate);
            let before = cells[cell];
            var added = key * value;
            switch i32(RULE) {
                case RWKV7: { added -= strength(token, at) * strength(token, own.keys + at) * answer; }
                case DELTA: { added = strength(token, gate) * key * (value - fading * answer); }
                case MAMBA2: { added *= strength(token, gate); }
                default: {}
            }
            cells[cell] = fading * before + added;
            total += queries(token, at) * select(cells[cell], before + bonus(0, gate) * added, RULE == RWKV6);
        }
    }
    total = column_sum(lane, total);
    if lane.thread < 16 && column_of(lane) < own.value_size {
        set_out(token, column, total);
    }
}
