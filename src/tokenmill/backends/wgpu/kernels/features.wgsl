// Fills the rows of negative tokens.

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let row = first_row() + id.y;
    if id.x < own.width && of_token(TOKEN, row) < 0 {
        set_out(row, id.x, features(row, id.x));
    }
}
