// A thread has one channel, and its cells are that channel's earlier values, the oldest first.

fn cell_index(lane: Lane, cell: u32) -> u32 {
    let channel = lane.group * 64 + lane.thread;
    return select(NO_CELL, cell * own.width + channel, channel < own.width);
}

fn advance(lane: Lane, token: u32) {
    let channel = lane.group * 64 + lane.thread;
    if channel >= own.width {
        return;
    }
    let latest = x(token, channel);
    var total = cells[0];
    if HAS_WEIGHT {
        total = 0.0;
        for (var tap = 0u; tap < TAPS - 1; tap++) {
            total += cells[tap * (CELLS / (TAPS - 1))] * weight(0, channel * TAPS + tap);
        }
        total += latest * weight(0, channel * TAPS + TAPS - 1);
    }
    set_out(token, channel, total + bias(0, channel));
    for (var cell = 1u; cell < CELLS; cell++) {
        cells[cell - 1] = cells[cell];
    }
    cells[CELLS - 1] = latest;
}
