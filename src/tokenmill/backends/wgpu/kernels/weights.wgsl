// Reads a piece of a matrix. A row is its codes, its scales and its offsets; see gpu_layout.py.

fn bytes_of(word: u32) -> vec4u {
    return (vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(255);
}

fn halves_of(bits: vec4u) -> vec4f {
    return vec4f(unpack2x16float(bits.x | (bits.y << 16)), unpack2x16float(bits.z | (bits.w << 16)));
}

// LEVELS_0 to LEVELS_3 hold the 16 levels as bytes.
fn levels_of(nibbles: vec4u) -> vec4u {
    let is_odd_word = (nibbles & vec4u(4)) != vec4u(0);
    let low = select(vec4u(LEVELS_0), vec4u(LEVELS_1), is_odd_word);
    let high = select(vec4u(LEVELS_2), vec4u(LEVELS_3), is_odd_word);
    return (select(low, high, nibbles > vec4u(7)) >> ((nibbles & vec4u(3)) * 8)) & vec4u(255);
}

fn four_codes(start: u32, column: u32) -> vec4f {
    if CODING == U4 {
        let word = matrix_data[start + column / 128 * 16 + column % 64 / 4];
        let nibbles = bytes_of(word >> (column % 128 / 64 * 4)) & vec4u(15);
        if HAS_LEVELS {
            return vec4f(levels_of(nibbles));
        }
        return vec4f(nibbles);
    }
    if CODING == F32 {
        let at = start + column;
        return bitcast<vec4f>(vec4u(matrix_data[at], matrix_data[at + 1], matrix_data[at + 2], matrix_data[at + 3]));
    }
    if CODING == F16 || CODING == BF16 {
        let a = matrix_data[start + column / 2];
        let b = matrix_data[start + column / 2 + 1];
        if CODING == F16 {
            return vec4f(unpack2x16float(a), unpack2x16float(b));
        }
        return bitcast<vec4f>(vec4u(a << 16, a & 0xffff0000, b << 16, b & 0xffff0000));
    }
    let bytes = bytes_of(matrix_data[start + column / 4]);
    if CODING == E5M2 {
        return halves_of(bytes << vec4u(8));
    }
    if CODING == E4M3 {
        return 256.0 * halves_of(((bytes & vec4u(127)) << vec4u(7)) | ((bytes & vec4u(128)) << vec4u(8)));
    }
    return vec4f(bytes);
}

// `column` is a multiple of 4, as is every group.
fn four_weights(row: u32, column: u32) -> vec4f {
    let values = four_codes(row * own.row_words, column);
    if !HAS_SCALES {
        return values;
    }
    let scale_words = select(own.groups, own.groups / 2, HALF_SCALES);
    let start = row * own.row_words + own.code_words;
    let group = column / own.group;
    var scale: f32;
    if HALF_SCALES {
        scale = unpack2x16float(matrix_data[start + group / 2] >> (group % 2 * 16)).x;
    } else {
        scale = bitcast<f32>(matrix_data[start + group]);
    }
    if HAS_OFFSETS {
        return fma(values, vec4f(scale), vec4f(bitcast<f32>(matrix_data[start + scale_words + group])));
    }
    return (values - own.middle) * scale;
}

// The input that a column of the piece's member multiplies.
fn input_column(member: u32, column: u32) -> u32 {
    if HAS_ORDER {
        return u32(order(member, column));
    }
    return column;
}
