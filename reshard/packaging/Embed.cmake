# Sets `variable` to a file's bytes, escaped for a C string. A change to the file configures again.
function(read_as_c_string variable path)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  set(${variable} "${bytes}" PARENT_SCOPE)
endfunction()
