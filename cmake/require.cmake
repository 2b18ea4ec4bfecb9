# Missing dependencies are collected, so that one message names them all.
function(sessile_require found description packages)
  if(NOT ${found})
    set_property(GLOBAL APPEND PROPERTY sessile_missing "${description}")
    set_property(GLOBAL APPEND PROPERTY sessile_packages "${packages}")
  endif()
endfunction()

function(sessile_stop_if_missing)
  get_property(missing GLOBAL PROPERTY sessile_missing)
  get_property(packages GLOBAL PROPERTY sessile_packages)
  if(missing)
    list(JOIN missing ", " missing)
    list(JOIN packages " " packages)
    message(FATAL_ERROR "To build, Sessile needs ${missing}. On Debian:\n"
      "  sudo apt-get install ${packages}\n")
  endif()
endfunction()
