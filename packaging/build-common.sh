# What build-deb and build-rpm share. They source it from the repository's root, with their own arguments.
# shellcheck shell=sh disable=SC2034
umask 022
# dpkg and rpm sort a pre-release before its release only with a tilde.
version=$(scripts/version | sed -E 's/\.?(a|b|rc|dev)/~\1/')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tree=$scratch/tree
mkdir -p dist
# They would no longer match the package that is built now.
rm -f dist/SHA256SUMS

if [ $# -eq 0 ]; then
    packaging/build-tree "$tree"
else
    cp -a "$1" "$tree"
fi

# Prints one of the scripts in packaging/deb, with common.sh in its place.
maintainer_script() {
    sed -e '/^\. \.\/common\.sh$/{r packaging/deb/common.sh' -e 'd}' "packaging/deb/$1"
}
