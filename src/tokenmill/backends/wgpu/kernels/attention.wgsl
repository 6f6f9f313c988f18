// A workgroup attends with one head of one row, 64 places at a time. Each thread scores a place,
// and then adds up its own pairs of columns.

const PAIRS_A_THREAD = (HEAD_SIZE + 127) / 128;

var<workgroup> query: array<vec2f, HEAD_SIZE / 2>;
var<workgroup> weights: array<f32, 64>;
var<workgroup> slots: array<u32, 64>;

fn score_of(slot: u32, head: u32, distance: i32) -> f32 {
    var score = 0.0;
    for (var pair = 0u; pair < HEAD_SIZE / 2; pair++) {
        score += dot(query[pair], unpack2x16float(cache[slot + pair]));
    }
    if own.softcap > 0.0 {
        score = own.softcap * safe_tanh(score / own.softcap);
    }
    return score + slopes[head] * f32(distance);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = id.x;
    let row = id.y;
    let token = select(row, u32(of_row(OUT_ROWS, row)), own.has_output_rows != 0);
    let pairs = u32(HEAD_SIZE / 2);
    for (var pair = thread; pair < pairs; pair += 64) {
        let at = row * own.queries_stride + own.queries_start + head * HEAD_SIZE + 2 * pair;
        query[pair] = vec2f(queries[at], queries[at + 1]) * own.scale;
    }

    // The places to visit are the sinks, and then those from `nearest` on.
    let here = of_row(PLACES, token);
    let source = of_row(SOURCES, token);
    let nearest = max(source, here + 1 - i32(own.window));
    let sinks = max(0, min(i32(own.sinks), nearest) - source);
    let visits = sinks + here + 1 - nearest;

    var highest = -1e30;
    var mass = 0.0;
    var totals: array<vec2f, PAIRS_A_THREAD>;
    for (var start = 0; start < visits; start += 64) {
        workgroupBarrier();
        let visit = start + i32(thread);
        var score = -3e38;
        if visit < visits {
            let place = select(nearest + visit - sinks, source + visit, visit < sinks);
            slots[thread] = key_start(token, head / (own.heads / KV_HEADS), u32(place));
            score = score_of(slots[thread], head, place - here);
        }
        let higher = max(highest, highest_of(thread, score));
        let fading = exp(highest - higher);
        weights[thread] = select(0.0, exp(score - higher), visit < visits);
        mass = mass * fading + sum_of(thread, weights[thread]);
        highest = higher;
        for (var turn = 0u; turn * 64 + thread < pairs; turn++) {
            var total = totals[turn] * fading;
            let column = key_to_value() + turn * 64 + thread;
            for (var other = 0; other < min(64, visits - start); other++) {
                total += weights[other] * unpack2x16float(cache[slots[other] + column]);
            }
            totals[turn] = total;
        }
    }
    for (var turn = 0u; turn * 64 + thread < pairs; turn++) {
        let at = row * own.out_stride + head * HEAD_SIZE + 2 * (turn * 64 + thread);
        out[at] = totals[turn].x / mass;
        out[at + 1] = totals[turn].y / mass;
    }
}
