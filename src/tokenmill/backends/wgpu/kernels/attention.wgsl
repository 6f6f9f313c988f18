// A workgroup attends with one head of one row, 64 places at a time. Each thread scores a place,
// and then adds up its own pairs of columns. The order of a sum depends only on the query's place.

const VALUE_PAIRS = (OUT_SIZE + 1) / 2;
const VALUE_START = select(KEY_PAIRS, 0, STORED_SIZE == 0);
const PAIRS_A_THREAD = (VALUE_PAIRS + 63) / 64;
const UNSEEN = 0xffffffffu;

var<workgroup> query: array<vec2f, KEY_PAIRS>;
var<workgroup> weights: array<f32, 64>;
var<workgroup> records: array<u32, 64>;

fn score_of(record: u32, head: u32, distance: i32) -> f32 {
    var score = 0.0;
    for (var pair = 0u; pair < KEY_PAIRS; pair++) {
        score += dot(query[pair], unpack2x16float(cache_data[record + pair]));
    }
    if own.softcap > 0.0 {
        score = own.softcap * safe_tanh(score / own.softcap);
    }
    let reach = i32(own.distances / 2);
    let clipped = u32(clamp(distance + reach, 0, i32(own.distances) - 1));
    return score + slopes(0, head) * f32(distance) + distance_bias(clipped, head);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = id.x;
    let row = first_row() + id.y;
    let token = token_of(row);
    for (var pair = thread; pair < KEY_PAIRS; pair += 64) {
        let at = head * HEAD_SIZE + 2 * pair;
        let second = select(0.0, queries(row, at + 1), 2 * pair + 1 < HEAD_SIZE);
        query[pair] = vec2f(queries(row, at), second) * own.scale;
    }

    // A sink logit, or an earlier result with its log-sum-exp, counts as one more key.
    var highest = select(-1e30, sink_logits(0, head), HAS_SINK_LOGITS);
    var mass = select(0.0, 1.0, HAS_SINK_LOGITS || HAS_EARLIER);
    var totals: array<vec2f, PAIRS_A_THREAD>;
    if HAS_EARLIER {
        let start = head * (OUT_SIZE + 1);
        highest = earlier(row, start + OUT_SIZE);
        for (var turn = 0u; turn < PAIRS_A_THREAD; turn++) {
            let at = start + min(2 * (turn * 64 + thread), OUT_SIZE - 1);
            totals[turn] = vec2f(earlier(row, at), earlier(row, at + 1));
        }
    }

    let visits = visits_of(token);
    for (var start = 0; start < visits.count; start += 64) {
        workgroupBarrier();
        let place = place_of(visits, row, start + i32(thread));
        var record = UNSEEN;
        var score = -3e38;
        if place >= 0 {
            record = record_of(token, head / own.heads_a_group, place);
            score = score_of(record, head, distance_to(visits, row, place));
        }
        records[thread] = record;
        let higher = max(highest, highest_of(thread, score));
        let fading = exp(highest - higher);
        weights[thread] = select(0.0, exp(score - higher), place >= 0);
        mass = mass * fading + sum_of(thread, weights[thread]);
        highest = higher;
        for (var turn = 0u; turn * 64 + thread < VALUE_PAIRS; turn++) {
            var total = totals[turn] * fading;
            let pair = VALUE_START + turn * 64 + thread;
            for (var other = 0; other < min(64, visits.count - start); other++) {
                if records[other] != UNSEEN {
                    total += weights[other] * unpack2x16float(cache_data[records[other] + pair]);
                }
            }
            totals[turn] = total;
        }
    }

    let start = head * (OUT_SIZE + u32(IS_CONTINUED));
    for (var turn = 0u; turn * 64 + thread < VALUE_PAIRS; turn++) {
        let column = 2 * (turn * 64 + thread);
        let mixed = totals[turn] / select(mass, 1.0, mass == 0.0);
        set_out(row, start + column, mixed.x);
        if column + 1 < OUT_SIZE {
            set_out(row, start + column + 1, mixed.y);
        }
    }
    if IS_CONTINUED && thread == 0 {
        set_out(row, start + OUT_SIZE, highest + log(mass));
    }
}
