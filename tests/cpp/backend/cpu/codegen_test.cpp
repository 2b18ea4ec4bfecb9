#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <limits>
#include <random>
#include <sstream>

#include "backend/cpu/codegen/compiler.h"
#include "base/error.h"
#include "support/kernel_runner.h"

namespace sessile::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using enum ElementType;

constexpr std::array kTypes = {boolean, int8,   int16,   int32,    int64,   uint8,  uint16,
                               uint32,  uint64, float16, bfloat16, float32, float64};

bool takes(Operation operation, ElementType type) {
  if (is_transcendental(operation) || operation == Operation::square_root) return is_float(type);
  const bool is_bitwise =
      operation >= Operation::bitwise_and && operation <= Operation::shift_right;
  return !is_bitwise || !is_float(type);
}

std::vector<Use> every_use(ElementType type) {
  std::vector<Use> uses;
  for (int number = 0; number <= static_cast<int>(Operation::select); ++number) {
    const auto operation = static_cast<Operation>(number);
    if (takes(operation, type))
      uses.push_back({operation, is_comparison(operation) ? boolean : type});
  }
  for (ElementType result : kTypes) {
    uses.push_back({Operation::cast, result});
    if (size_of(result) == size_of(type)) uses.push_back({Operation::bit_cast, result});
  }
  return uses;
}

std::vector<Literal> awkward_values(ElementType type) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  std::vector<Literal> values = {Literal::from_double(type, std::nan(""))};
  for (double magnitude :
       {0.0,     1e-40,      3e-8,   0.3,    0.5,        1.0,    1.5,    2.0,    2.5,
        3.0,     7.0,        8.0,    31.0,   64.0,       127.5,  128.0,  256.0,  65519.0,
        65520.0, 0x1p23 + 1, 0x1p31, 0x1p32, 0x1p52 + 1, 0x1p63, 0x1p64, 3.4e38, kInfinity}) {
    values.push_back(Literal::from_double(type, magnitude));
    values.push_back(Literal::from_double(type, -magnitude));
  }
  std::mt19937_64 random(1);
  while (values.size() < 64) {
    values.push_back({type, random() >> (type == boolean ? 63 : 64 - 8 * size_of(type))});
  }
  return values;
}

/// Every pair of awkward values.
std::vector<Tensor> awkward_operands(ElementType type) {
  const std::vector<Literal> values = awkward_values(type);
  const int64_t count = std::ssize(values);
  std::vector<Tensor> operands;
  for (ElementType element : {type, type, type, boolean}) {
    operands.push_back(Tensor::zeros(element, {count * count}));
  }
  for (int64_t position = 0; position < count * count; ++position) {
    operands[0].set(position, values[position % count]);
    operands[1].set(position, values[position / count]);
    operands[2].set(position, values[position % 61]);
    operands[3].data.get()[position] = static_cast<std::byte>(position % 3 * 64);
  }
  return operands;
}

bool is_same(Literal left, Literal right) {
  return left == right || (std::isnan(left.as_double()) && std::isnan(right.as_double()));
}

bool is_allowed(Use use, std::span<const Literal> operands, Literal found) {
  const Literal expected = apply(use.operation, use.result, operands);
  if (is_same(expected, found)) return true;
  if (!is_float(use.result)) return false;
  if (use.operation == Operation::minimum || use.operation == Operation::maximum) {
    return expected.as_double() == found.as_double();
  }
  if (use.operation == Operation::multiply_add) {
    const auto either_rounding = [&]<typename Wide>(Wide) {
      const auto operand = [&](int position) {
        return static_cast<Wide>(operands[position].as_double());
      };
      const auto gives = [&](Wide value) {
        return is_same(Literal::from_double(use.result, value), found);
      };
      return gives(operand(0) * operand(1) + operand(2)) ||
             gives(std::fma(operand(0), operand(1), operand(2)));
    };
    return use.result == float64 ? either_rounding(0.0) : either_rounding(0.0F);
  }
  // The tests of vector math hold each function to its own bound.
  const int64_t steps = use.result == float32 ? 8 : 1;
  if (use.operation == Operation::sigmoid && expected.as_double() < 0x1p-126 &&
      use.result != float64) {
    return found.as_double() >= 0 && found.as_double() <= 0x1p-126;
  }
  return is_transcendental(use.operation) && std::isfinite(found.as_double()) &&
         std::signbit(found.as_double()) == std::signbit(expected.as_double()) &&
         std::abs(static_cast<int64_t>(found.bits - expected.bits)) <= steps;
}

void expect_as_defined(Use use, const std::vector<Tensor>& operands, const Tensor& result) {
  for (int64_t position = 0; position < result.size(); ++position) {
    std::vector<Literal> values;
    for (int operand = 0; operand < arity(use.operation); ++operand) {
      const bool is_condition = use.operation == Operation::select && operand == 0;
      values.push_back(operands[is_condition ? 3 : operand].get(position));
    }
    if (is_allowed(use, values, result.get(position))) continue;
    ADD_FAILURE() << name_of(use.operation) << " to " << name_of(use.result) << " of "
                  << to_string(values.front()) << " ... " << to_string(values.back()) << " gave "
                  << to_string(result.get(position)) << ", not "
                  << to_string(apply(use.operation, use.result, values));
    return;
  }
}

class Codegen : public ::testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Variants, Codegen, ::testing::ValuesIn(runnable_cpu_targets()),
                         [](const auto& variant) { return variant.param; });

TEST_P(Codegen, EveryOperationOnEveryTypeIsAsDefined) {
  for (ElementType type : kTypes) {
    const std::vector<Use> uses = every_use(type);
    const std::vector<Tensor> operands = awkward_operands(type);
    for (int lanes : {1, 2, 4, 8, 16}) {
      SCOPED_TRACE(fmt::format("{} lanes of {}", lanes, name_of(type)));
      const std::vector<Tensor> results = run_elementwise(GetParam(), lanes, uses, operands);
      for (size_t number = 0; number < uses.size(); ++number) {
        expect_as_defined(uses[number], operands, results[number]);
      }
    }
  }
}

TEST_P(Codegen, ExtremesWithLiteralsPropagateNotANumber) {
  const std::vector<Tensor> operands = awkward_operands(float32);
  for (Operation operation : {Operation::minimum, Operation::maximum}) {
    for (double bound : {0.0, -2.0, std::nan("")}) {
      for (int lanes : {1, 4, 8, 16}) {
        loop::Builder builder;
        const loop::Value first = builder.multiply(builder.task(), builder.integer(lanes));
        const loop::Value value =
            builder.load(builder.offset(builder.buffer(0, float32), first), lanes);
        builder.store(builder.offset(builder.buffer(1, float32), first),
                      builder.apply(operation, {value, builder.like(value, bound)}));
        const Tensor result = Tensor::zeros(float32, {64});
        run_function(std::move(builder).finish(), GetParam(), {operands[0], result}, {},
                     64 / lanes);
        Tensor bounds = Tensor::zeros(float32, {64});
        for (int position = 0; position < 64; ++position)
          bounds.set(position, Literal::from_double(float32, bound));
        expect_as_defined({operation, float32}, {operands[0], bounds}, result);
      }
    }
  }
}

TEST_P(Codegen, AProductMinusItsRoundedValueIsZero) {
  loop::Builder builder;
  const auto address = [&](int number) { return builder.buffer(number, float32); };
  const loop::Value score = builder.load(address(0), 1);
  const loop::Value scaled = builder.multiply(score, builder.like(score, 0.3));
  builder.store(address(1), builder.subtract(scaled, builder.load(address(1), 1)));
  const Tensor largest = Tensor::scalar(Literal::from_double(float32, -3.4e38F * 0.3F));
  run_function(std::move(builder).finish(), GetParam(),
               {Tensor::scalar(Literal::from_double(float32, -3.4e38F)), largest});
  EXPECT_EQ(largest.get(0).as_double(), 0);
}

TEST_P(Codegen, EveryNarrowFloatConvertsAndEveryTieRoundsToEven) {
  constexpr int64_t kCount = 1 << 16;
  for (ElementType type : {float16, bfloat16}) {
    Tensor narrow = Tensor::zeros(type, {kCount});
    Tensor wide = Tensor::zeros(float32, {3 * kCount});
    for (uint64_t bits = 0; bits < kCount; ++bits) {
      narrow.set(bits, {type, bits});
      const double next = Literal{type, (bits + 1) % kCount}.as_double();
      const Literal tie = Literal::from_double(float32, (narrow.get(bits).as_double() + next) / 2);
      for (uint64_t side = 0; side < 3; ++side) {
        wide.set(3 * bits + side, {float32, (tie.bits + side - 1) & 0xffffffff});
      }
    }
    for (const auto& [source, target] : {std::pair(narrow, float32), std::pair(wide, type)}) {
      const Use use = {Operation::cast, target};
      const std::vector operands(4, source);
      expect_as_defined(use, operands, run_elementwise(GetParam(), 8, {use}, operands)[0]);
    }
  }
}

/// Elements that end where the process's memory does.
Tensor before_guard_page(ElementType type, int64_t size) {
  const size_t page = sysconf(_SC_PAGESIZE);
  auto* start = static_cast<std::byte*>(
      mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start + page, page, PROT_NONE);
  return {type, {size}, {start + page - size * size_of(type), [=](std::byte*) {
                           munmap(start, 2 * page);
                         }}};
}

TEST_P(Codegen, MaskedLanesTouchNoMemoryAndLoadZero) {
  constexpr int kSize = 5;
  for (ElementType type : {boolean, int8, float16, float32, int64}) {
    for (int lanes : {1, 4, 16}) {
      SCOPED_TRACE(fmt::format("{} lanes of {}", lanes, name_of(type)));
      loop::Builder builder;
      const loop::Value first = builder.multiply(builder.task(), builder.integer(lanes));
      const loop::Value positions = builder.add(first, builder.lane_index(int64, lanes));
      const loop::Value mask = builder.less(positions, builder.scalar(0));
      const loop::Value backward = builder.subtract(builder.integer(kSize - 1), positions);
      const auto at_first = [&](int number) {
        return builder.offset(builder.buffer(number, type), first);
      };
      const loop::Value loaded = builder.load(at_first(0), lanes, mask);
      builder.store(at_first(1), loaded);
      builder.store(at_first(2), builder.gather(builder.buffer(0, type), positions, mask));
      builder.store(at_first(3), loaded, mask);
      builder.scatter(builder.buffer(4, type), backward, loaded, mask);

      std::vector tensors = {before_guard_page(type, kSize), Tensor::zeros(type, {16}),
                             Tensor::zeros(type, {16}), before_guard_page(type, kSize),
                             before_guard_page(type, kSize)};
      const auto number = [&](int value) { return Literal::from_integer(type, value); };
      for (int position = 0; position < kSize; ++position)
        tensors[0].set(position, number(position));
      run_function(std::move(builder).finish(), GetParam(), tensors, {kSize}, 16 / lanes);
      for (int position = 0; position < 16; ++position) {
        const Literal expected = number(position < kSize ? position : 0);
        EXPECT_EQ(tensors[1].get(position), expected);
        EXPECT_EQ(tensors[2].get(position), expected);
        if (position >= kSize) continue;
        EXPECT_EQ(tensors[3].get(position), expected);
        EXPECT_EQ(tensors[4].get(kSize - 1 - position), expected);
      }
    }
  }
}

TEST_P(Codegen, TheLastLaneOfAScatterWins) {
  loop::Builder builder;
  builder.scatter(builder.buffer(0, int32), builder.broadcast(builder.scalar(0), 16),
                  builder.lane_index(int32, 16));
  const Tensor target = Tensor::zeros(int32, {2});
  run_function(std::move(builder).finish(), GetParam(), {target}, {1});
  EXPECT_EQ(target.get(1).as_integer(), 15);
}

TEST_P(Codegen, LoopsBranchesVariablesAndScratchWork) {
  loop::Builder builder;
  const loop::Value sum = builder.variable(builder.like(builder.lane_index(int64, 4), 0));
  builder.loop(builder.scalar(0), builder.scalar(1), [&](loop::Value counter) {
    const auto add = [&](loop::Value term) {
      builder.write(sum, builder.add(builder.read(sum), term));
    };
    builder.branch(
        builder.less(counter, builder.integer(3)), [&] { add(builder.lane_index(int64, 4)); },
        [&] { builder.loop(builder.integer(0), counter, add); });
  });
  const loop::Value scratch = builder.scratch(builder.integer(64), int64);
  builder.prefetch(builder.offset(scratch, builder.integer(int64_t{1} << 50)), 2);
  builder.store(scratch, builder.read(sum));
  const loop::Value pair = builder.shuffle(builder.load(scratch, 4), builder.read(sum), {7, 1});
  builder.store(builder.buffer(0, int64), builder.shuffle(pair, pair, {2}));
  const loop::Function function = std::move(builder).finish();

  const auto result = [&](int64_t begin, int64_t end) {
    const Tensor total = Tensor::zeros(int64, {1});
    run_function(function, GetParam(), {total}, {begin, end});
    return total.get(0).as_integer();
  };
  EXPECT_EQ(result(1, 5), 3 + 3 + (0 + 1 + 2) + (0 + 1 + 2 + 3));
  EXPECT_EQ(result(2, 2), 0);
  EXPECT_EQ(result(2, -7), 0);
}

TEST_P(Codegen, TheFirstFaultIsKept) {
  loop::Builder builder;
  builder.fault(builder.add(builder.task(), builder.integer(7)), builder.scalar(0));
  const runtime::FaultRecord fault =
      run_function(std::move(builder).finish(), GetParam(), {}, {5}, 3);
  EXPECT_NE(fault.is_raised, 0);
  EXPECT_EQ(fault.index, 7);
  EXPECT_EQ(fault.extent, 5);
}

std::string assembly_of(const loop::Function& function, std::string_view variant) {
  return cpu::Compiler(cpu_target(variant))
      .compile(function, "kernel", cpu::Compiler::Format::assembly);
}

TEST(MachineCode, EveryTargetCompilesEverythingAndCallsOnlyForFloat64) {
  for (const std::string& variant : known_cpu_targets()) {
    for (ElementType type : kTypes) {
      std::vector<Use> uses = every_use(type);
      std::erase_if(uses, [&](Use use) {
        return is_float(type) && type != float64 && use.operation == Operation::remainder;
      });
      const int lanes = std::min(16, cpu_target(variant).vector_bytes / size_of(type));
      const std::string code = assembly_of(elementwise_function(type, lanes, uses), variant);
      const bool calls =
          code.find(variant.starts_with("neon") ? "\tbl\t" : "\tcall") != std::string::npos;
      EXPECT_EQ(calls, type == float64) << name_of(type) << " on " << variant;
    }
  }
}

TEST(MachineCode, AMaximumWithALiteralIsOneInstruction) {
  for (const char* variant : {"avx512", "avx2", "sse2"}) {
    for (double bound : {0.0, 6.0}) {
      loop::Builder builder;
      const loop::Value address = builder.buffer(0, float32);
      const loop::Value value = builder.load(address, cpu_target(variant).vector_bytes / 4);
      builder.store(address,
                    builder.apply(Operation::maximum, {value, builder.like(value, bound)}));
      const std::string code = assembly_of(std::move(builder).finish(), variant);
      EXPECT_THAT(code, HasSubstr("maxps"));
      EXPECT_THAT(code, Not(HasSubstr("cmp")));
    }
  }
}

TEST(MachineCode, AccumulatorsStayInRegisters) {
  for (const auto& [variant, rows] : {std::pair("avx512", 14), {"avx2", 6}}) {
    const int lanes = cpu_target(variant).vector_bytes / 4;
    loop::Builder builder;
    const auto address = [&](int buffer, loop::Value step, int stride, int offset) {
      const loop::Value start = builder.multiply(step, builder.integer(stride));
      return builder.offset(builder.buffer(buffer, float32),
                            builder.add(start, builder.integer(offset)));
    };
    std::vector<loop::Value> sums(2 * rows);
    for (loop::Value& sum : sums) sum = builder.variable(builder.literal({float32, 0}, lanes));
    builder.loop(builder.integer(0), builder.scalar(0), [&](loop::Value step) {
      const std::array right = {builder.load(address(1, step, 2 * lanes, 0), lanes),
                                builder.load(address(1, step, 2 * lanes, lanes), lanes)};
      for (int row = 0; row < rows; ++row) {
        const loop::Value left = builder.load(address(0, step, rows, row), 1);
        for (int column = 0; column < 2; ++column) {
          const loop::Value sum = sums[2 * row + column];
          builder.write(sum, builder.apply(Operation::multiply_add,
                                           {left, right[column], builder.read(sum)}));
        }
      }
    });
    for (int number = 0; number < 2 * rows; ++number) {
      builder.store(address(2, builder.task(), 1, number * lanes), builder.read(sums[number]));
    }
    const std::string code = assembly_of(std::move(builder).finish(), variant);
    EXPECT_THAT(code, Not(HasSubstr("%rsp")));
    std::istringstream words(code);
    EXPECT_EQ(std::count_if(std::istream_iterator<std::string>(words), {},
                            [](const std::string& word) { return word.starts_with("vfmadd"); }),
              2 * rows);
  }
}

TEST(MachineCode, ADotProductOfBytesIsOneInstructionWithVnni) {
  for (const auto& [variant, feature] :
       {std::pair("avx512", ",+avx512vnni"), {"avx2", ",+avxvnni"}, {"neon", ""}}) {
    CpuTarget target = cpu_target(variant);
    target.features += feature;
    loop::Builder builder;
    const loop::Value sums = builder.buffer(0, ElementType::int32);
    loop::Instruction product;
    product.opcode = loop::Opcode::dot_product;
    product.operands = {builder.load(sums, target.vector_bytes / 4),
                        builder.load(builder.buffer(1, ElementType::uint8), 4),
                        builder.load(builder.buffer(2, ElementType::int8), target.vector_bytes)};
    product.type = builder.type_of(product.operands[0]);
    builder.store(sums, builder.append(std::move(product)));
    const std::string code = cpu::Compiler(target).compile(std::move(builder).finish(), "kernel",
                                                           cpu::Compiler::Format::assembly);
    EXPECT_EQ(code.find("vpdpbusd") != std::string::npos, target.name != "neon") << variant;
  }
}

TEST(CpuTargets, AnUnknownNameIsRefused) { EXPECT_THROW(cpu_target("mmx"), Error); }

}  // namespace
}  // namespace sessile::testing
