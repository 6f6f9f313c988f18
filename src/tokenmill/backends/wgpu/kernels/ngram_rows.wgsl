// Each head's row of the table. The remainder of the signed hash is found by long division.

fn result(row: u32, head: u32) -> i32 {
    let at = head / own.heads_per_order * 2;
    let hash = bitcast<vec2u>(vec2i(hashes(row, at), hashes(row, at + 1)));
    let size = u32(sizes(0, head));
    var rest = select(0u, size - 1, hash.y >= 0x80000000u);
    for (var bit = 63; bit >= 0; bit--) {
        let word = select(hash.x, hash.y, bit >= 32);
        rest = (2 * rest + ((word >> u32(bit % 32)) & 1)) % size;
    }
    return starts(0, head) + i32(rest);
}
