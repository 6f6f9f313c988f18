fn result(row: u32, column: u32) -> f32 {
    let score = sums(row, column) * own.scale;
    return logistic(sign(score) * sqrt(at_least(abs(score), own.smallest)));
}
