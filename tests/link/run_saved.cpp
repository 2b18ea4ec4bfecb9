// For each folder that it is given, runs model.sessile, whose inputs must have fixed shapes. It
// reads their bytes from input_0, input_1 and so on, and writes output_0, output_1 and so on.

#include <sessile/sessile.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

namespace {

int64_t bytes_of(const sessile_tensor& tensor) {
  const auto element = [&]() -> int64_t {
    switch (tensor.type) {
      case SESSILE_BOOL:
      case SESSILE_INT8:
      case SESSILE_UINT8:
        return 1;
      case SESSILE_INT16:
      case SESSILE_UINT16:
      case SESSILE_FLOAT16:
      case SESSILE_BFLOAT16:
        return 2;
      case SESSILE_INT32:
      case SESSILE_UINT32:
      case SESSILE_FLOAT32:
        return 4;
      default:
        return 8;
    }
  };
  return std::accumulate(tensor.shape, tensor.shape + tensor.rank, element(), std::multiplies());
}

bool run(const sessile_model* model, const std::filesystem::path& folder) {
  std::vector<std::vector<char>> contents;
  std::vector<sessile_tensor> inputs;
  for (size_t position = 0; position < sessile_input_count(model); ++position) {
    const sessile_port& port = *sessile_input(model, position);
    sessile_tensor& input = inputs.emplace_back(sessile_tensor{port.type, port.rank, port.shape});
    input.data = contents.emplace_back(bytes_of(input)).data();
    std::ifstream(folder / ("input_" + std::to_string(position)))
        .read(contents.back().data(), bytes_of(input));
  }
  sessile_results* results = sessile_run(model, inputs.data(), inputs.size());
  if (results == nullptr) return false;
  for (size_t position = 0; position < sessile_output_count(model); ++position) {
    const sessile_tensor& output = *sessile_result(results, position);
    std::ofstream(folder / ("output_" + std::to_string(position)))
        .write(static_cast<const char*>(output.data), bytes_of(output));
  }
  sessile_free_results(results);
  return true;
}

}  // namespace

int main(int count, char** arguments) {
  for (int position = 1; position < count; ++position) {
    const std::filesystem::path folder = arguments[position];
    sessile_model* model = sessile_load((folder / "model.sessile").c_str(), 0);
    if (model == nullptr || !run(model, folder)) {
      std::cerr << folder << ": " << sessile_last_error() << '\n';
      return 1;
    }
    sessile_free_model(model);
  }
  return 0;
}
