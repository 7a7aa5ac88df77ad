# Installs packages and tools. lib.sh sources it, and sets $root.
# shellcheck shell=bash disable=SC2154

# Installs those of the named Debian packages that are missing.
install_packages() { in_turn apt install_missing "$@"; }

install_missing() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here, so these or their equivalents must be installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  if [[ -z $(find "$root/build" -maxdepth 1 -name apt.updated -mmin -60) ]]; then
    "${as_root[@]}" apt-get update -qq
    touch "$root/build/apt.updated"
  fi
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# private_apt FOLDER ARGUMENT... runs apt-get with its package lists in FOLDER/lists.
private_apt() {
  mkdir -p "$1/lists/partial"
  apt-get -qq -o "Dir::State::Lists=$1/lists" -o Dir::Cache= -o APT::Sandbox::User="$(id -un)" "${@:2}"
}

# unpack_packages FOLDER PACKAGE... unpacks Debian packages there, in order, and installs nothing.
# They come from the system's sources, or from the one line in $apt_source.
unpack_packages() {
  local folder=$1 package
  shift
  mkdir -p "$folder"
  local apt=(private_apt "$folder")
  if [[ -n ${apt_source:-} ]]; then
    echo "$apt_source" >"$folder/sources.list"
    apt+=(-o "Dir::Etc::SourceList=$folder/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Status=/dev/null)
  fi
  "${apt[@]}" update
  for package in "$@"; do
    (cd "$folder" && "${apt[@]}" download "$package" && dpkg-deb -x "$package"_*.deb . && rm "$package"_*.deb)
  done
  rm -r "$folder/lists"
}

arm_sysroot=$root/build/tools/arm64

# Unpacks the arm64 builds of the named Debian packages, and of all that they need, into
# $arm_sysroot. The system's own architectures and packages stay as they are.
provide_arm_sysroot() {
  [[ -e $arm_sysroot/packages && $(<"$arm_sysroot/packages") == "$*" ]] && return
  command -v apt-get >/dev/null || die "the Arm sysroot is made from Debian's packages, with apt-get"
  echo "Unpacking Debian's arm64 libraries into $arm_sysroot"
  local next package link
  mkdir -p "$root/build/tools"
  next=$(mktemp -d "$arm_sysroot.XXXXXX")
  mkdir -p "$next/lists/archives/partial"
  local apt=(private_apt "$next" -o "Dir::Cache::Archives=$next/lists/archives"
    -o Dir::State::Status=/dev/null -o Debug::NoLocking=true
    -o APT::Architecture=arm64 -o APT::Architectures=arm64)
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends "$@"
  for package in "$next"/lists/archives/*.deb; do dpkg-deb -x "$package" "$next"; done
  rm -r "$next/lists"
  # An absolute link would lead out of the sysroot.
  find "$next" -type l -lname '/*' | while read -r link; do
    ln -sfnr "$next$(readlink "$link")" "$link"
  done
  echo "$*" >"$next/packages"
  chmod 755 "$next"
  rm -rf "$arm_sysroot"
  mv "$next" "$arm_sysroot"
}

# Puts promtool on PATH. Installing Debian's package would also start a Prometheus server, so it is
# only unpacked.
provide_promtool() {
  local tools=$root/build/tools
  PATH=$PATH:$tools/usr/bin
  command -v promtool >/dev/null && return
  command -v apt-get >/dev/null || die "the tests need promtool, which comes with Prometheus"
  unpack_packages "$tools" prometheus
}

# Prints the address from which this machine gets Debian 12.
debian_mirror() {
  # shellcheck disable=SC2016
  apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' |
    grep '/debian/$' | sed -n 1p || die "this needs a mirror of Debian 12 among apt's sources"
}

# Where there is no ROCm, provides enough for the next build to compile the AMD module for gfx942
# and link it. Debian 12's HIP runtime serves for linking, but only Debian 13's headers and device
# libraries know gfx942.
provide_hip() {
  local tools=$root/build/tools/hip mirror
  [[ -e ${ROCM_PATH:-/opt/rocm}/lib/cmake/hip || ${CMAKE_ARGS:-} == *-DATTND_HIP=OFF* ]] && return
  if ! grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then
    echo "Without ROCm, the AMD module is built only on Debian 12" >&2
    return
  fi
  install_packages clang-22 clang-tools-22 lld-22 llvm-22 libamdhip64-5 debian-archive-keyring python3
  [[ -e $tools/usr/include/hip/hip_runtime.h ]] && return
  mirror=$(debian_mirror) || exit
  apt_source="deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" \
    unpack_packages "$tools" rocm-device-libs-17 libamdhip64-dev
}

new_grpc=${ATTND_GRPC_PREFIX:-$root/build/tools/grpc-1.83}

# Puts conda-forge's gRPC 1.83, with its protobuf and Abseil, in $new_grpc.
provide_new_grpc() {
  [[ -e $new_grpc/lib/cmake/grpc ]] && return
  [[ -z ${ATTND_GRPC_PREFIX:-} ]] || die "ATTND_GRPC_PREFIX is $new_grpc, which has no lib/cmake/grpc"
  command -v micromamba >/dev/null ||
    die "gRPC 1.83 is fetched with micromamba, which is not on PATH. Install it" \
      "(https://mamba.readthedocs.io), or set ATTND_GRPC_PREFIX to an installation of gRPC"
  echo "Installing gRPC 1.83 from conda-forge into $new_grpc"
  rm -rf "$new_grpc"
  micromamba create --quiet --yes --prefix "$new_grpc" --override-channels --channel conda-forge libgrpc=1.83
}

venv=$root/build/venv

make_venv() {
  install_packages python3-venv
  [[ -x $venv/bin/pip ]] || PATH=/usr/bin:$PATH python3 -m venv "$venv"
}

pip_install() { "$venv/bin/pip" install --quiet --no-compile "$@"; }

# Where there is a CUDA Toolkit, provides the Tile compiler for the next build: 400 MB of NVIDIA's
# wheels, which work together only if they are of one release.
provide_tile() {
  local tools=$root/build/tools/tile release=13.5.37
  [[ ${CMAKE_ARGS:-} =~ -DATTND_(CUDA|TILE)=OFF || -e $tools/$release ]] && return
  if ! PATH=$PATH:${CUDAToolkit_ROOT:-/usr/local/cuda}/bin command -v nvcc >/dev/null; then
    echo "Without a CUDA Toolkit, the Tile compiler is not installed" >&2
    return
  fi
  echo "Installing the CUDA Tile compiler $release into $tools"
  make_venv
  rm -rf "$tools"
  pip_install --no-deps --target "$tools" \
    nvidia-{nvvm,cuda-{crt,nvcc,runtime,tileiras,cuobjdump,nvdisasm}}=="$release"
  touch "$tools/$release"
}

# Installs the test tools and the linters into $venv, and puts the checkout's package on its path.
# That needs no build, so the two can run side by side.
provide_python() {
  local package=$root/client/python wanted
  wanted=$(sha256sum <"$package/requirements-dev.txt")
  [[ -e $venv/installed && $(<"$venv/installed") == "$wanted" ]] && return
  echo "Installing PyTorch and other Python packages into $venv"
  make_venv
  pip_install -r "$package/requirements-dev.txt"
  echo "$package/src" >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/attnd.pth"
  echo "$wanted" >"$venv/installed"
}

# $venv has the oldest transformers that the package takes. This puts the newest in folder $1.
provide_newest_transformers() {
  local release=5.27.1
  [[ ! -e $1/$release ]] || return 0
  rm -rf "$1"
  pip_install --no-warn-conflicts --target "$1" "transformers==$release"
  touch "$1/$release"
}
