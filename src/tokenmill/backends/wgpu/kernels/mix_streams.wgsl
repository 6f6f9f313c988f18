// Also sums a row's experts, as streams of which there is one output.

fn result(row: u32, column: u32) -> f32 {
    let outputs = own.width / own.size;
    var total = 0.0;
    for (var stream = 0u; stream < own.inputs; stream++) {
        let weight = select(1.0, weights(row, stream * outputs + column / own.size), HAS_WEIGHTS);
        total += weight * x(row, stream * own.size + column % own.size);
    }
    return total;
}
