fn result(row: u32, column: u32) -> f32 {
    let first = output_token(row);
    let stop = min(output_token(row + 1), u32(of_token(SEQUENCE_STOP, first)));
    var total = 0.0;
    for (var token = first; token < stop; token++) {
        total += x(token, column);
    }
    return total / f32(stop - first);
}
