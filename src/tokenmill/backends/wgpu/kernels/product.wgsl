// A workgroup multiplies 16 rows of weights with a tile of TILE_ROWS inputs, a block of columns
// at a time. Four threads share each row of weights, and each decodes a weight once for the whole
// tile. An input's sum has one order, whatever TILE_ROWS is and whatever else the tile holds.
//
// An input is a row of x and a part of that row. With `tiles` (see tiles.wgsl), a part is a choice
// of a stack's member. Without, it is a group of a block-diagonal matrix, or simply 0.

const NO_INPUT = 0xffffffffu;
// Of four columns each. With fewer inputs a block is longer, and so there are fewer barriers.
const QUADS = 256 / TILE_ROWS;

var<workgroup> starts: array<u32, TILE_ROWS>;
var<workgroup> tile: array<vec4f, QUADS * TILE_ROWS>;
var<workgroup> sums: array<f32, 64 * TILE_ROWS>;

// The row and the part of the tile's input n. The row is NO_INPUT past the tile's end.
fn input_of(id: vec3u, n: u32) -> vec2u {
    if HAS_TILES {
        let pair = i32(tiles(first_row() + id.y, id.z * TILE_WORDS + 1 + n));
        return vec2u(select(u32(pair) / own.choices, NO_INPUT, pair < 0), u32(pair) % own.choices);
    }
    let row = first_row() + id.y * TILE_ROWS + n;
    return vec2u(select(NO_INPUT, row, row < stop_row()), own.first_part + id.z);
}

fn input_value(start: u32, member: u32, column: u32) -> f32 {
    if start == NO_INPUT || column >= own.columns {
        return 0.0;
    }
    return x_data[start + input_column(member, column)];
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var member = 0u;
    var top = 0u;
    if HAS_TILES {
        let chosen = i32(tiles(first_row() + id.y, id.z * TILE_WORDS)) - i32(own.first_member);
        if chosen < 0 || chosen >= i32(own.members) {
            return;
        }
        member = u32(chosen);
    } else {
        top = (own.first_part + id.z) * own.part_outputs;
    }
    // Rows of the whole matrix that are in both the piece and the part.
    let output = max(top, own.first) + id.x * 16 + thread / 4;
    let stop = min(top + own.part_outputs, own.first + own.outputs);
    let weights_row = member * own.outputs + min(output, stop - 1) - own.first;

    if thread < TILE_ROWS {
        let input = input_of(id, thread);
        starts[thread] = select(x_at(input.x, input.y * own.x_step), NO_INPUT, input.x == NO_INPUT);
    }
    var totals: array<vec4f, TILE_ROWS>;
    for (var block = 0u; block < own.columns; block += 4 * QUADS) {
        let quads = min(QUADS, (own.columns - block + 3) / 4);
        workgroupBarrier();
        for (var slot = thread; slot < QUADS * (TILE_ROWS - 1) + quads; slot += 64) {
            let start = starts[slot / QUADS];
            let at = block + slot % QUADS * 4;
            tile[slot] = vec4f(
                input_value(start, member, at),
                input_value(start, member, at + 1),
                input_value(start, member, at + 2),
                input_value(start, member, at + 3),
            );
        }
        workgroupBarrier();
        for (var quad = thread % 4; quad < quads; quad += 4) {
            let weights = four_weights(weights_row, block + 4 * quad);
            for (var n = 0u; n < TILE_ROWS; n++) {
                totals[n] = fma(weights, tile[n * QUADS + quad], totals[n]);
            }
        }
    }
    for (var n = 0u; n < TILE_ROWS; n++) {
        sums[n * 64 + thread] = (totals[n].x + totals[n].y) + (totals[n].z + totals[n].w);
    }
    workgroupBarrier();
    for (var n = thread % 4; n < TILE_ROWS; n += 4) {
        let input = input_of(id, n);
        if output < stop && input.x != NO_INPUT {
            let at = n * 64 + thread / 4 * 4;
            var total = (sums[at] + sums[at + 1]) + (sums[at + 2] + sums[at + 3]);
            let column = input.y * own.out_step + output - top;
            if HAS_BIAS {
                total += bias(own.first_member + member, output);
            }
            if ACCUMULATES {
                total += out(input.x, column);
            }
            set_out(input.x, column, total);
        }
    }
}
