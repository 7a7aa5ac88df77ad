# The wheel's package folder gets the component `python`, and `server` unless that is left out.
install(TARGETS attnd_python LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS attnctl COMPONENT python EXCLUDE_FROM_ALL)

if(ATTND_WHEEL)  # Installing from a checkout must not replace the checkout's own module.
  set_target_properties(attnd_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
endif()
