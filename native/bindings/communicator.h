// Binds the communicators of tensor parallelism, and the instruction that uses them.
#pragma once

#include "bindings/bound_program.h"
#include "runtime/communicator.h"

namespace tokenmill {

template <>
struct Given<Communicator*> {
  using Type = nb::object;
  static Communicator* convert(BoundProgram& self, Type communicator) {
    self.children.push_back(communicator);
    return nb::cast<Communicator*>(communicator);
  }
};

// Keeps the shared memory mapped.
struct BoundSharedMemoryCommunicator : SharedMemoryCommunicator {
  BoundSharedMemoryCommunicator(int rank, int size, double timeout_seconds, Dense<uint8_t> memory)
      : SharedMemoryCommunicator(rank, size, timeout_seconds, {memory.data(), memory.size()}),
        memory(memory) {}

  Dense<uint8_t> memory;
};

inline void bind_communicators(nb::module_& module, nb::class_<BoundProgram>& program) {
  nb::exception<PeerLost>(module, "PeerLost", PyExc_RuntimeError);
  nb::class_<Communicator>(module, "Communicator").def("abort", &Communicator::abort);
  nb::class_<BoundSharedMemoryCommunicator, Communicator>(module, "SharedMemoryCommunicator")
      .def(nb::init<int, int, double, Dense<uint8_t>>(), nb::arg("rank"), nb::arg("size"),
           nb::arg("timeout_seconds"), nb::arg("memory").noconvert())
      .def_static("bytes_for", &SharedMemoryCommunicator::bytes_for, nb::arg("size"));
  nb::class_<SocketCommunicator, Communicator>(module, "SocketCommunicator")
      .def(nb::init<int, double, const std::vector<int>&>(), nb::arg("rank"),
           nb::arg("timeout_seconds"), nb::arg("sockets"));
  bind_instruction(program, "exchange", &Program::exchange);
}

}  // namespace tokenmill
