# The installed tree, which can be moved: the command finds the library, and the library its plugins, by relative paths.

include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moe)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

set_target_properties(moe_command PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
set_target_properties(moe_headers PROPERTIES EXPORT_NAME headers)
set_target_properties(moe_static PROPERTIES EXPORT_NAME static)
install(TARGETS moe moe_static moe_headers EXPORT moe INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS moe_command)
install(DIRECTORY core/include/moe TYPE INCLUDE)

include(${CMAKE_CURRENT_LIST_DIR}/licenses.cmake)
install(DIRECTORY ${MOE_LICENSE_FOLDER} DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/moe-runtime)

install(EXPORT moe NAMESPACE moe:: FILE moe-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/moe-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moe-config-version.cmake DESTINATION ${package_folder})

get_target_property(static_needs moe_static MOE_SHARED_DEPENDENCIES)
list(JOIN static_needs " " static_needs)
configure_file(cmake/moe.pc.in moe.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/moe.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
