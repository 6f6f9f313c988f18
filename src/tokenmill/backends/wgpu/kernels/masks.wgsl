// The places that a query visits. MASK is a `MaskKind` of ir/ops/attention.py.

// So many sinks from `source` on come first. Then come the places from `nearest` on, or the listed.
struct Visits { here: i32, source: i32, sinks: i32, nearest: i32, count: i32 }

fn visits_of(token: u32) -> Visits {
    let here = of_token(PLACE, token);
    let row_to_place = here - i32(token);
    let window = i32(own.window);
    var source = select(of_token(SOURCE_LEN, token), 0, MASK == BIDIRECTIONAL);
    var nearest = max(source, here + 1 - window);
    var stop = here + 1;
    switch i32(MASK) {
        case BIDIRECTIONAL: {
            stop = min(of_token(SEQUENCE_STOP, token) + row_to_place, max(here + window, i32(own.sinks)));
        }
        case CROSS: {
            nearest = 0;
            stop = source;
        }
        case CHUNK: { nearest = max(source, here / window * window); }
        case SPANS: { stop = of_token(SPAN_STOP, token) + row_to_place; }
        case WINDOWS: {
            nearest = of_token(WINDOW_START, token) + row_to_place;
            stop = of_token(WINDOW_STOP, token) + row_to_place;
            source = nearest;
        }
        case INDICES: { return Visits(here, source, 0, nearest, i32(own.listed)); }
        default: {}
    }
    let sinks = max(0, min(i32(own.sinks), nearest) - source);
    let blocks = stop / i32(own.stride) - nearest / i32(own.stride);
    return Visits(here, source, sinks, nearest, sinks + blocks);
}

// How many places from `place` on a tree's query sees.
fn path_from(row: u32, here: i32, place: i32) -> i32 {
    let trunk = min(i32(listed(row, 0)), here);
    var count = max(0, trunk - place) + i32(place <= here);
    for (var n = 1u; n < own.listed; n++) {
        let ancestor = i32(listed(row, n));
        count += i32(ancestor >= max(trunk, place) && ancestor < here);
    }
    return count;
}

// -1 if the query does not see it.
fn place_of(visits: Visits, row: u32, visit: i32) -> i32 {
    if visit >= visits.count {
        return -1;
    }
    if MASK == INDICES {
        let place = i32(listed(row, u32(visit)));
        return select(-1, place, place >= visits.nearest && place <= visits.here && ends_block(place));
    }
    let stride = i32(own.stride);
    let near = (visits.nearest / stride + visit - visits.sinks + 1) * stride - 1;
    let place = select(near, visits.source + visit, visit < visits.sinks);
    if MASK == TREE && path_from(row, visits.here, place) == path_from(row, visits.here, place + 1) {
        return -1;
    }
    return place;
}

fn distance_to(visits: Visits, row: u32, place: i32) -> i32 {
    if MASK == TREE {
        return 1 - path_from(row, visits.here, place);
    }
    return place - visits.here;
}
