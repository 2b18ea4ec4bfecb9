#include "runtime/host/linker.h"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "base/error.h"
#include "runtime/library.h"

namespace sessile::runtime {
namespace {

constexpr uint64_t kLargestAlignment = 4096;
// An indirect jump through the eight bytes at `kStubAddress`.
constexpr std::array<uint32_t, 4> kX86Stub = {0x000225FF};
constexpr std::array<uint32_t, 4> kArmStub = {0x58000050, 0xD61F0200};  // ldr x16; br x16
constexpr size_t kStubAddress = 8;

void expect(bool condition) {
  if (!condition) fail("its machine code is not in a form that this release can load");
}

template <typename Record>
Record read(std::string_view bytes, uint64_t position) {
  expect(position < bytes.size() / sizeof(Record));
  Record record;
  std::memcpy(&record, bytes.data() + position * sizeof record, sizeof record);
  return record;
}

void* address_of(const std::string& name) {
  for (const LibraryFunction& function : library_functions()) {
    if (name == function.name) return function.address;
  }
  // LLVM calls the C library for copies, and for what an old CPU has no instruction for.
  void* address = dlsym(RTLD_DEFAULT, name.c_str());
  if (address == nullptr) fail("its machine code calls '{}', which this system lacks", name);
  return address;
}

/// The four bytes at `place`, made to refer to `target`. Both are offsets from the start of a page.
uint32_t patch_x86(uint64_t type, int64_t place, int64_t target) {
  expect(type == R_X86_64_PC32 || type == R_X86_64_PLT32);
  return static_cast<uint32_t>(target - place);
}

uint32_t patch_arm(uint64_t type, int64_t place, int64_t target, uint32_t instruction) {
  const auto with_field = [&](int64_t value, int shift, int bits) {
    const uint32_t mask = ((1U << bits) - 1) << shift;
    return instruction = (instruction & ~mask) | ((static_cast<uint32_t>(value) << shift) & mask);
  };
  const auto with_offset = [&](int scale) { return with_field((target & 0xFFF) >> scale, 10, 12); };
  switch (type) {
    case R_AARCH64_CALL26:
    case R_AARCH64_JUMP26:
      expect(std::abs(target - place) < (1 << 27));
      return with_field((target - place) >> 2, 0, 26);
    case R_AARCH64_ADR_PREL_PG_HI21:
      with_field((target >> 12) - (place >> 12), 29, 2);
      return with_field(((target >> 12) - (place >> 12)) >> 2, 5, 19);
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC:
      return with_offset(0);
    case R_AARCH64_LDST16_ABS_LO12_NC:
      return with_offset(1);
    case R_AARCH64_LDST32_ABS_LO12_NC:
      return with_offset(2);
    case R_AARCH64_LDST64_ABS_LO12_NC:
      return with_offset(3);
    default:
      expect(type == R_AARCH64_LDST128_ABS_LO12_NC);
      return with_offset(4);
  }
}

/// All references within it are relative, so it is built first and mapped afterwards.
class Image {
 public:
  /// Gives the offset of the object's function.
  uint64_t add(std::string_view object) {
    const auto header = read<Elf64_Ehdr>(object, 0);
    is_arm_ = header.e_machine == EM_AARCH64;
    expect(object.starts_with(ELFMAG) && (is_arm_ || header.e_machine == EM_X86_64) &&
           header.e_shoff <= object.size());
    sections_.clear();
    for (int number = 0; number < header.e_shnum; ++number) {
      Section& section =
          sections_.emplace_back(Section{read<Elf64_Shdr>(object.substr(header.e_shoff), number)});
      const Elf64_Shdr& about = section.about;
      expect(about.sh_offset <= object.size() && (about.sh_flags & SHF_WRITE) == 0 &&
             about.sh_addralign <= kLargestAlignment);
      section.bytes = object.substr(about.sh_offset, about.sh_size);
      if ((about.sh_flags & SHF_ALLOC) != 0 && about.sh_type == SHT_PROGBITS)
        section.start = append(section.bytes, about.sh_addralign);
    }
    for (const Section& section : sections_) {
      if (section.about.sh_type == SHT_RELA && at(section.about.sh_info).start) relocate(section);
    }
    return entry();
  }

  std::string bytes;

 private:
  struct Section {
    Elf64_Shdr about;
    std::string_view bytes;
    std::optional<uint64_t> start;
  };

  const Section& at(uint64_t number) const {
    expect(number < sections_.size());
    return sections_[number];
  }

  uint64_t append(std::string_view part, uint64_t alignment) {
    alignment = std::max<uint64_t>(alignment, 1);
    bytes.resize((bytes.size() + alignment - 1) / alignment * alignment);
    bytes += part;
    return bytes.size() - part.size();
  }

  uint64_t stub_for(const std::string& name) {
    if (!stubs_.contains(name)) {
      void* const address = address_of(name);
      const auto& stub = is_arm_ ? kArmStub : kX86Stub;
      stubs_[name] = append({reinterpret_cast<const char*>(stub.data()), sizeof stub}, sizeof stub);
      std::memcpy(&bytes[stubs_[name] + kStubAddress], &address, sizeof address);
    }
    return stubs_[name];
  }

  uint64_t locate(const Elf64_Sym& symbol) const {
    const Section& section = at(symbol.st_shndx);
    expect(section.start && symbol.st_value <= section.bytes.size());
    return *section.start + symbol.st_value;
  }

  void relocate(const Section& list) {
    const Section& patched = at(list.about.sh_info);
    const Section& symbols = at(list.about.sh_link);
    const std::string_view names = at(symbols.about.sh_link).bytes;
    for (size_t number = 0; number < list.bytes.size() / sizeof(Elf64_Rela); ++number) {
      const auto relocation = read<Elf64_Rela>(list.bytes, number);
      const auto symbol = read<Elf64_Sym>(symbols.bytes, ELF64_R_SYM(relocation.r_info));
      const uint64_t type = ELF64_R_TYPE(relocation.r_info);
      const bool is_external = symbol.st_shndx == SHN_UNDEF;
      const bool loads_address = !is_arm_ && is_external &&
                                 (type == R_X86_64_GOTPCREL || type == R_X86_64_GOTPCRELX ||
                                  type == R_X86_64_REX_GOTPCRELX);
      uint32_t word = 0;
      expect(symbol.st_name <= names.size() && patched.bytes.size() >= sizeof word &&
             relocation.r_offset <= patched.bytes.size() - sizeof word &&
             std::in_range<int32_t>(relocation.r_addend));
      const std::string_view name = names.substr(symbol.st_name);
      const uint64_t start = is_external ? stub_for(std::string(name.substr(0, name.find('\0')))) +
                                               (loads_address ? kStubAddress : 0)
                                         : locate(symbol);
      const int64_t target = static_cast<int64_t>(start) + relocation.r_addend;
      const auto place = static_cast<int64_t>(*patched.start + relocation.r_offset);
      std::memcpy(&word, &bytes[place], sizeof word);
      word = is_arm_ ? patch_arm(type, place, target, word)
                     : patch_x86(loads_address ? R_X86_64_PC32 : type, place, target);
      std::memcpy(&bytes[place], &word, sizeof word);
    }
  }

  uint64_t entry() const {
    for (const Section& section : sections_) {
      const size_t count =
          section.about.sh_type == SHT_SYMTAB ? section.bytes.size() / sizeof(Elf64_Sym) : 0;
      for (size_t number = 0; number < count; ++number) {
        const auto symbol = read<Elf64_Sym>(section.bytes, number);
        if (symbol.st_info == ELF64_ST_INFO(STB_GLOBAL, STT_FUNC) && symbol.st_shndx != SHN_UNDEF)
          return locate(symbol);
      }
    }
    fail("its machine code defines no function");
  }

  bool is_arm_ = false;
  std::vector<Section> sections_;
  std::map<std::string, uint64_t> stubs_;
};

}  // namespace

HostKernels link_objects(const std::vector<std::string>& objects) {
  Image image;
  std::vector<uint64_t> entries;
  for (const std::string& object : objects) entries.push_back(image.add(object));
  const size_t size = image.bytes.size() + 1;
  expect(std::in_range<int32_t>(size));
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("out of memory: cannot allocate {} bytes for code", size);
  HostKernels kernels{{}, {memory, [size](void* start) { munmap(start, size); }}};
  std::memcpy(memory, image.bytes.data(), image.bytes.size());
  if (mprotect(memory, size, PROT_READ | PROT_EXEC) != 0)
    fail("this process may not make memory executable: {}", std::strerror(errno));
  __builtin___clear_cache(static_cast<char*>(memory), static_cast<char*>(memory) + size);
  for (const uint64_t entry : entries)
    kernels.functions.push_back(reinterpret_cast<HostKernel>(static_cast<char*>(memory) + entry));
  return kernels;
}

}  // namespace sessile::runtime
