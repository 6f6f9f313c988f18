// Changes records and fields as wholes, since few changes of bytes leave a program that loads.
#include <cmath>
#include <map>
#include <random>
#include <set>

#include "input.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace fuzz {
namespace {

class Mutator {
 public:
  Mutator(std::vector<Record>& records, unsigned seed) : records_(records), random_(seed) {}

  void mutate() {
    remember(any(records_));
    Record& record = any(records_);
    const size_t choice = below(20);
    if (choice == 0 || record.fields.empty()) return move_record();
    if (choice == 1)
      return void(record.fields.erase(record.fields.begin() + below(record.fields.size())));
    if (choice <= 5) return borrow_field(record);
    if (choice == 6) return resize(any(record.fields));
    if (choice == 7) return replace_everywhere(any(record.fields));
    change_element(any(record.fields));
  }

  size_t below(size_t limit) { return random_() % limit; }

 private:
  template <class List>
  auto any(List& list) -> decltype(list[0])& {
    return list[below(list.size())];
  }

  // The fields seen in any input, by the kind of record or the operation.
  static std::vector<Field>& known_fields(Record& record) {
    static std::map<std::string, std::vector<Field>> known;
    const Field* op = record.find("op");
    const std::string& key = op ? op->data : record.kind;
    return known[known.size() < 200 || known.contains(key) ? key : ""];
  }

  void remember(Record& record) {
    std::vector<Field>& known = known_fields(record);
    for (const Field& field : record.fields) {
      (known.size() < 500 ? known.emplace_back() : any(known)) = field;
    }
  }

  void borrow_field(Record& record) {
    if (known_fields(record).empty()) return;
    const Field other = any(known_fields(record));
    Field* own = record.find(other.name);
    (own ? *own : record.fields.emplace_back()) = other;
  }

  void move_record() {
    const Record moved = any(records_);
    if (below(2)) records_.insert(records_.begin() + below(records_.size()), moved);
    if (below(2) && records_.size() > 1) records_.erase(records_.begin() + below(records_.size()));
  }

  void resize(Field& field) {
    const size_t sizes[] = {0, field.size() / 2, field.size() + 1, 2 * field.size()};
    field.data.resize(sizes[below(4)] * field.element_bytes());
  }

  int64_t near(int64_t value) {
    constexpr int64_t kEdges[] = {-1,        0,         1,        2,       3,       15,
                                  16,        17,        32,       255,     256,     257,
                                  4096,      1 << 14,   1 << 20,  1 << 28, 1 << 29, INT32_MAX / 2,
                                  INT32_MAX, INT64_MAX, INT64_MIN};
    const uint64_t own = value;
    const uint64_t close[] = {own + 1, own - 1, own + 4, own + 32, own * 2, own / 2, below(64)};
    return below(3) ? close[below(std::size(close))] : kEdges[below(std::size(kEdges))];
  }

  // A width changes in all the places that must agree on it.
  void replace_everywhere(const Field& source) {
    if (!source.has_integers()) return;
    const int64_t old = source.integer(below(source.size())), replacement = near(old);
    for (Record& record : records_) {
      for (Field& field : record.fields) {
        if (!field.has_integers() || field.size() > 3) continue;
        const size_t last = field.size() - 1;
        if (field.integer(last) == old) field.set_integer(last, replacement);
      }
    }
  }

  void change_element(Field& field) {
    if (field.size() == 0) return;
    const size_t index = below(field.size());
    if (field.has_integers()) return field.set_integer(index, near(field.integer(index)));
    if (field.type == 'f') {
      constexpr float kEdges[] = {0, -1, 1e-45f, 0.5f, 1e6f, 3e38f, INFINITY, -INFINITY, NAN};
      field.data.replace(4 * index, 4, bytes_of(kEdges[below(std::size(kEdges))]));
      return;
    }
    static std::map<std::string, std::set<std::string>> words;
    if (field.type != 's' || words.size() > 200) return;
    std::set<std::string>& own = words[field.name];
    if (own.size() < 100) own.insert(field.data);
    field.data = *std::next(own.begin(), below(own.size()));
  }

  std::vector<Record>& records_;
  std::minstd_rand random_;
};

// Refusals are quick and many, so they fill libFuzzer's corpus, and few of their mutants run. Half
// of all mutants start from one of these instead. The first ones are the seeds, which stay.
constexpr size_t kLastingInputs = 128, kRunnableInputs = 256;
std::vector<std::string> runnable;

}  // namespace

void note_runnable(std::string_view input) {
  static size_t count = 0;
  if (runnable.size() < kRunnableInputs) return void(runnable.emplace_back(input));
  runnable[kLastingInputs + count++ % (kRunnableInputs - kLastingInputs)] = input;
}

}  // namespace fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  if (seed % 2 && !fuzz::runnable.empty()) {
    const std::string& own = fuzz::runnable[seed / 2 % fuzz::runnable.size()];
    size = own.copy(reinterpret_cast<char*>(data), most);
  }
  if (size == 0) return LLVMFuzzerMutate(data, size, most);
  std::string_view rest(reinterpret_cast<const char*>(data) + 1, size - 1);
  std::vector<fuzz::Record> records = fuzz::take_records(rest);
  fuzz::Mutator mutator(records, seed);
  if (records.empty() || mutator.below(10) == 0) return LLVMFuzzerMutate(data, size, most);
  if (mutator.below(4) == 0) data[0] = mutator.below(256);
  do mutator.mutate();
  while (mutator.below(3) == 0);
  const std::string bytes = fuzz::bytes_of(records);
  if (bytes.size() >= most) return size;
  std::memcpy(data + 1, bytes.data(), bytes.size());
  return bytes.size() + 1;
}
