# Sets `variable` to the C++ files in the given folders and below them, so that a folder is a target.
function(attnd_sources variable)
  list(TRANSFORM ARGN APPEND /*.cc)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()
