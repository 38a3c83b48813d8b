#!/usr/bin/env bash
# Makes the .deb and the tarball, deletes the sources and the build, and uses both:   packages.sh SOURCE_FOLDER
# shellcheck source=tests/core/install/common.sh
source "$(dirname "$0")/common.sh"

make_repository
cmake -S repository -B build -DMOE_PLUGINS=reference -DMOE_TESTS=OFF -DCMAKE_BUILD_TYPE=None >/dev/null
cmake --build build --target package >/dev/null
mv build/moe-runtime*.{deb,tar.gz} .
rm -rf repository build

[[ $(dpkg-deb --field moe-runtime_*.deb Depends) == *libc6* ]]
dpkg-deb --extract moe-runtime_*.deb deb
mkdir tarball
tar -xf moe-runtime-*.tar.gz -C tarball --strip-components=1

for tree in "$work/deb/usr" "$work/tarball"; do
    check_command "$tree"
    cmp "$tree/share/doc/moe-runtime/licenses/json-c.txt" /usr/share/doc/libjson-c-dev/copyright
    cmp "$tree/share/doc/moe-runtime/licenses/pcre2.txt" /usr/share/doc/libpcre2-dev/copyright
    rm -rf host
    build_example host "-DCMAKE_PREFIX_PATH=$tree"
    check_host reference host/host
    MOE_PLUGIN_PATH=$(dirname "$(find "$tree" -name reference.so)") check_host reference host/static_host
done
