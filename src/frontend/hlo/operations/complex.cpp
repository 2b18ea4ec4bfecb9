// Complex numbers, as a real and an imaginary tensor.

#include <algorithm>
#include <set>

#include "frontend/hlo/registry.h"
#include "ops/complex.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::hlo {
namespace {

using namespace ops;

Value zeros_like(const Value& value) { return broadcast_to(scalar_like(value, 0), value.shape()); }

/// The operand as complex numbers, also if it is real.
Operand number(const Call& call, int position) {
  if (position < call.count() && call.operands()[position].imaginary)
    return call.operands()[position];
  return {call.input(position), zeros_like(call.input(position))};
}

Complex parts(const Operand& z) { return {z.tensor, z.imaginary}; }
Operand joined(const Complex& z) { return {z.real, z.imaginary}; }

Value compare(const Call& call) {
  const Operand a = number(call, 0);
  const Operand b = number(call, 1);
  const std::string_view direction = call.word("comparison_direction");
  if (direction != "EQ" && direction != "NE") fail("complex numbers have no order");
  const Value is_same = equal(a.tensor, b.tensor) & equal(a.imaginary, b.imaginary);
  return direction == "EQ" ? is_same : ~is_same;
}

Operand convert(const Call& call) {
  const Operand z = number(call, 0);
  const ElementType type = call.result_element();
  return {cast(z.tensor, type), call.result_type().is_complex ? cast(z.imaginary, type) : Value()};
}

/// The same computation on real numbers, which serves both parts if all that it does is add.
Computation for_each_part(Computation computation) {
  for (Parameter& parameter : computation.parameters) parameter.type.is_complex = false;
  computation.result_types.reset();
  for (Instruction& instruction : computation.instructions) {
    if (instruction.name != "add" && instruction.name != "subtract")
      fail("its computation may only add complex numbers");
    for (Type& type : instruction.types) type.is_complex = false;
  }
  if (!computation.captures.empty()) fail("its computation may only add complex numbers");
  return computation;
}

Operand linear(const Registry::Entry& entry, const Call& call) {
  if (call.find("applies") != nullptr && call.word("applies") != "add")
    fail("its computation may only add complex numbers");
  std::optional<Computation> computation;
  std::vector<Region> regions;
  if (call.region_count() > 0) {
    const Computation& real = computation.emplace(for_each_part(*call.region(0).computation));
    regions.push_back({&call.module(), &real});
  }
  const auto on = [&](Value Operand::* part) {
    Operands operands = call.operands();
    for (Operand& operand : operands) {
      if (operand.imaginary) operand = Operand(operand.*part);
    }
    Call real = call.with(operands, regions);
    const Values results = tensors_of(entry.translate(real));
    if (results.size() != 1) fail("several results are not supported with complex numbers");
    return results[0];
  };
  return {on(&Operand::tensor), on(&Operand::imaginary)};
}

Operand bilinear(const Registry::Entry& entry, const Call& call) {
  call.expect_count(2);
  const auto product = [&](const Value& left, const Value& right) {
    Call real = call.with({left, right});
    return entry.translate(real)[0].tensor;
  };
  const Operand a = number(call, 0);
  const Operand b = number(call, 1);
  return {product(a.tensor, b.tensor) - product(a.imaginary, b.imaginary),
          product(a.tensor, b.imaginary) + product(a.imaginary, b.tensor)};
}

Operands fourier(Call& call) {
  call.expect_count(1);
  const std::string_view kind = call.word("fft_type");
  if (kind != "FFT" && kind != "IFFT" && kind != "RFFT" && kind != "IRFFT")
    fail("expected the type FFT, IFFT, RFFT or IRFFT");
  const Operand input = number(call, 0);
  expect_float(input.tensor);
  const int rank = input.tensor.rank();
  const auto count = static_cast<int>(call.integers("fft_length").size());
  if (count < 1 || count > rank) fail("expected 1 to {} lengths, found {}", rank, count);
  const Integers lengths = call.sizes("fft_length", count, 0);
  const bool is_inverse = kind[0] == 'I';
  const Complex spectrum = fourier_transform(
      {input.tensor, kind == "RFFT" ? Value() : input.imaginary}, axis_range(rank - count, rank),
      Shape(lengths.begin(), lengths.end()), is_inverse, kind.ends_with("RFFT"));
  double scale = 1;
  for (const int64_t length : lengths) scale *= static_cast<double>(length);
  const Operand result =
      is_inverse ? Operand(spectrum.real / scale, spectrum.imaginary / scale) : joined(spectrum);
  return {kind == "IRFFT" ? Operand(result.tensor) : result};
}

}  // namespace

Operands translate_complex(const std::string& name, const Registry::Entry& entry, Call& call) {
  using Formula = Complex (*)(const Complex&);
  static const std::map<std::string, Formula> kFormulas = {{"abs", [](const Complex& z) { return Complex{length_of(z)}; }},
                                                           {"exponential", exponential_of},
                                                           {"imag", [](const Complex& z) { return Complex{z.imaginary}; }},
                                                           {"log", logarithm_of},
                                                           {"real", [](const Complex& z) { return Complex{z.real}; }},
                                                           {"sqrt", root_of}};
  static const std::set<std::string> kLinear = {
      "add",    "broadcast",     "broadcast_in_dim", "dynamic_broadcast_in_dim", "negate", "reduce",
      "select", "reduce_window", "subtract"};
  if (const auto formula = kFormulas.find(name); formula != kFormulas.end()) {
    call.expect_count(1);
    return {joined(formula->second(parts(number(call, 0))))};
  }
  if (name == "compare") return {compare(call)};
  if (name == "convert") return {convert(call)};
  if (name == "divide") return {joined(quotient(parts(number(call, 0)), parts(number(call, 1))))};
  if (name == "multiply" || name == "dot" || name == "dot_general" || name == "convolution")
    return {bilinear(entry, call)};
  if (kLinear.contains(name) || (entry.kind == Registry::Kind::movement && name != "bitcast"))
    return {linear(entry, call)};
  // The others hand complex numbers on as they are, or refuse them.
  Operands results = entry.translate(call);
  if (name == "iota") results[0].imaginary = zeros_like(results[0].tensor);
  return results;
}

void add_complex(Registry& registry) {
  registry.add_general(
      "complex",
      [](Call& call) {
        call.expect_count(2);
        if (call.input(0).element() != call.input(1).element()) fail("expected parts of one type");
        return Operands{Operand(call.input(0), call.input(1))};
      },
      Registry::Kind::elementwise);
  registry.add_general(
      "conj",
      [](Call& call) {
        call.expect_count(1);
        const Operand& z = call.operands()[0];
        return Operands{z.imaginary ? Operand(z.tensor, -z.imaginary) : z};
      },
      Registry::Kind::elementwise);
  registry.add_general("fft", fourier);
}

}  // namespace sessile::hlo
