// Prints the profiler's types as a library's debug information has them, one fact a line:
//   TYPE.MEMBER OFFSET SIZE   (for a function pointer also the kinds of its parameters)
//   ENUMERATOR VALUE
#include <dwarf.h>
#include <elfutils/libdw.h>
#include <fcntl.h>

#include <cstdio>
#include <string>

namespace {

std::string name_of(Dwarf_Die die) { return dwarf_diename(&die) != nullptr ? dwarf_diename(&die) : ""; }

Dwarf_Word number_of(Dwarf_Die die, unsigned which) {
  Dwarf_Attribute attribute;
  Dwarf_Word value = 0;
  dwarf_formudata(dwarf_attr(&die, which, &attribute), &value);
  return value;
}

// Without typedefs and qualifiers. The tag of `void` is invalid.
Dwarf_Die type_of(Dwarf_Die die) {
  Dwarf_Attribute attribute;
  Dwarf_Die type{};
  if (dwarf_formref_die(dwarf_attr(&die, DW_AT_type, &attribute), &type) == nullptr) return {};
  return dwarf_peel_type(&type, &type) == 0 ? type : Dwarf_Die{};
}

int tag_of(Dwarf_Die die) { return die.addr != nullptr ? dwarf_tag(&die) : DW_TAG_unspecified_type; }

template <class Visit>
void for_each_child(Dwarf_Die parent, Visit visit) {
  Dwarf_Die child;
  for (int end = dwarf_child(&parent, &child); end == 0; end = dwarf_siblingof(&child, &child)) visit(child);
}

// Enough to tell one order of parameters from another.
std::string kind_of(Dwarf_Die type) {
  if (tag_of(type) != DW_TAG_pointer_type) return std::to_string(number_of(type, DW_AT_byte_size));
  const Dwarf_Die target = type_of(type);
  return tag_of(target) == DW_TAG_base_type || tag_of(target) == DW_TAG_pointer_type ? kind_of(target) + "*" : "*";
}

void print(const std::string& path, Dwarf_Die type, Dwarf_Word offset, bool whole) {
  const bool compound = tag_of(type) == DW_TAG_structure_type || tag_of(type) == DW_TAG_union_type;
  if (whole || !compound) {
    Dwarf_Word size = 0;
    dwarf_aggregate_size(&type, &size);
    printf("%s %lu %lu", path.c_str(), offset, size);
    if (tag_of(type) == DW_TAG_pointer_type && tag_of(type_of(type)) == DW_TAG_subroutine_type)
      for_each_child(type_of(type), [](Dwarf_Die parameter) { printf(" %s", kind_of(type_of(parameter)).c_str()); });
    puts("");
  }
  if (!compound) return;
  for_each_child(type, [&](Dwarf_Die member) {
    if (tag_of(member) != DW_TAG_member && tag_of(member) != DW_TAG_inheritance) return;
    print(name_of(member).empty() ? path : path + '.' + name_of(member), type_of(member),
          offset + number_of(member, DW_AT_data_member_location), false);
  });
}

void print_enumerators(Dwarf_Die type) {
  for_each_child(
      type, [](Dwarf_Die value) { printf("%s %lu\n", name_of(value).c_str(), number_of(value, DW_AT_const_value)); });
}

}  // namespace

int main(int argc, char** argv) {
  Dwarf* dwarf = argc == 2 ? dwarf_begin(open(argv[1], O_RDONLY), DWARF_C_READ) : nullptr;
  if (dwarf == nullptr) return fputs("usage: dump-layout LIBRARY_WITH_DEBUG_INFORMATION\n", stderr), 2;
  Dwarf_Die unit;
  for (Dwarf_CU* at = nullptr; dwarf_get_units(dwarf, at, &at, nullptr, nullptr, &unit, nullptr) == 0;) {
    if (name_of(unit).find("profiler") == std::string::npos) continue;
    for_each_child(unit, [](Dwarf_Die die) {
      if (tag_of(die) == DW_TAG_enumeration_type) print_enumerators(die);
      if (tag_of(die) != DW_TAG_typedef || !name_of(die).starts_with("ncclProfiler")) return;
      const Dwarf_Die type = type_of(die);
      tag_of(type) == DW_TAG_enumeration_type ? print_enumerators(type) : print(name_of(die), type, 0, true);
    });
  }
  dwarf_end(dwarf);
}
