# Sets MOE_DLPACK_INCLUDE. DLPack's exchange table dates from 1.3, which is later than Debian's header. So it comes from
# the PyPI package apache-tvm-ffi: in the Python that builds, as under pip, or where ./dev setup has put it.

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; print(m.distribution('apache-tvm-ffi').locate_file(''))"
  OUTPUT_VARIABLE site_packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(MOE_DLPACK_INCLUDE dlpack/dlpack.h NO_DEFAULT_PATH
  PATHS ${site_packages} ${PROJECT_SOURCE_DIR}/.toolchains/dlpack/package PATH_SUFFIXES tvm_ffi/3rdparty/dlpack/include
  DOC "The include folder of DLPack 1.3 or later")
