// A thread has one column of the result. For each half of x, its three cells are the largest gate,
// the sum of the weights and the weighted sum.

const HALVES = CELLS / 3;

fn cell_index(lane: Lane, cell: u32) -> u32 {
    let column = lane.group * 64 + lane.thread;
    return select(NO_CELL, (cell % 3 * HALVES + cell / 3) * own.width + column, column < own.width);
}

fn advance(lane: Lane, token: u32) {
    let column = lane.group * 64 + lane.thread;
    if column >= own.width {
        return;
    }
    let phase = u32(of_token(PLACE, token)) % own.stride;
    if phase == 0 {
        for (var cell = 0u; cell < 3; cell++) {
            cells[CELLS - 3 + cell] = cells[cell];
            cells[cell] = 0.0;
        }
    }
    for (var half = 0u; half < HALVES; half++) {
        let at = half * own.width + column;
        let gate = gates(token, at) + bias(phase, at);
        let earlier_peak = select(cells[3 * half], gate, cells[3 * half + 1] == 0.0);
        let peak = max(earlier_peak, gate);
        let kept = exp(earlier_peak - peak);
        let weight = exp(gate - peak);
        cells[3 * half] = peak;
        cells[3 * half + 1] = cells[3 * half + 1] * kept + weight;
        cells[3 * half + 2] = cells[3 * half + 2] * kept + weight * x(token, at);
    }
    set_out(token, column, cells[CELLS - 1] / cells[CELLS - 2]);
}
