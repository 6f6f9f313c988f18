// Each output row, beside the `own.span - 1` rows after it.

fn result(row: u32, column: u32) -> f32 {
    if INTERLEAVES {
        return x(output_token(row) + column % own.span, column / own.span);
    }
    let size = own.width / own.span;
    return x(output_token(row) + column / size, column % size);
}
