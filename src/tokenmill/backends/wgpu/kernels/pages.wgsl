// A page is [head, slot, record]. A record is the key and then any value, as pairs of half floats.
// One place in every `own.stride` has a record.

const KEY_PAIRS = (HEAD_SIZE + 1) / 2;
const RECORD = KEY_PAIRS + (STORED_SIZE + 1) / 2;

fn record_in_page(page: i32, head: u32, place: i32) -> u32 {
    let slots = (PAGE + own.stride - 1) / own.stride;
    return ((u32(page) * own.kv_heads + head) * slots + u32(place) % PAGE / own.stride) * RECORD;
}

// The record of a place in the token's sequence. Without a cache, pages follow the batch's rows.
fn record_of(token: u32, head: u32, place: i32) -> u32 {
    if IS_CACHED {
        return record_in_page(table_entry(own.state_group, token, place / PAGE), head, place);
    }
    let row = i32(token) - of_token(PLACE, token) + place;
    return record_in_page(row / PAGE, head, row);
}

fn ends_block(place: i32) -> bool {
    return u32(place + 1) % own.stride == 0;
}
