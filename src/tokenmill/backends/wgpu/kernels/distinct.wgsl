// Replaces each repetition of a place with -1. The columns before `own.first` are not places.

fn result(row: u32, column: u32) -> i32 {
    for (var earlier = own.first; earlier < column; earlier++) {
        if x(row, earlier) == x(row, column) {
            return -1;
        }
    }
    return x(row, column);
}
