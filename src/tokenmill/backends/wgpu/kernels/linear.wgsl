// A workgroup multiplies 16 rows of weights with TILE_ROWS of x, in blocks of 128 columns.
// Four threads share each row of weights, and each decodes a weight once for the whole tile.
// Rows of x past the batch's end are stale, and so are their results, which nothing reads.

var<workgroup> tile: array<vec4f, 32 * TILE_ROWS>;
var<workgroup> sums: array<f32, 64 * TILE_ROWS>;

fn input(row: u32, column: u32) -> f32 {
    if column >= own.columns {
        return 0.0;
    }
    var source = column;
    if HAS_ORDER {
        source = order[column];
    }
    return x[row * own.x_stride + own.x_start + source];
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let output = group.x * 16 + thread / 4;
    let weights_row = min(output, own.outputs - 1);
    let first_row = group.y * TILE_ROWS;
    var totals: array<f32, TILE_ROWS>;
    for (var block = 0u; block < own.columns; block += 128) {
        for (var slot = thread; slot < 32 * TILE_ROWS; slot += 64) {
            let row = first_row + slot / 32;
            let at = block + slot % 32 * 4;
            tile[slot] = vec4f(input(row, at), input(row, at + 1), input(row, at + 2), input(row, at + 3));
        }
        workgroupBarrier();
        for (var quad = thread % 4; quad < 32; quad += 4) {
            let weights = four_weights(weights_row, block + 4 * quad);
            for (var row = 0u; row < TILE_ROWS; row++) {
                totals[row] += dot(weights, tile[row * 32 + quad]);
            }
        }
        workgroupBarrier();
    }
    for (var row = 0u; row < TILE_ROWS; row++) {
        sums[row * 64 + thread] = totals[row];
    }
    workgroupBarrier();
    if output >= own.outputs {
        return;
    }
    for (var row = thread % 4; row < TILE_ROWS; row += 4) {
        let at = row * 64 + thread / 4 * 4;
        var total = sums[at] + sums[at + 1] + sums[at + 2] + sums[at + 3];
        if HAS_BIAS {
            total += bias[own.first + output];
        }
        out[(first_row + row) * own.out_stride + own.first + output] = total;
    }
}
