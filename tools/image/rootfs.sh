# shellcheck shell=bash
# Functions that fill a root folder with programs of this machine. Source it.

# rootfs_libraries ROOT PROGRAM: copies the loader and the system libraries that PROGRAM needs.
# Libraries that it finds in its own folder are the caller's to copy.
rootfs_libraries() {
	local root=$1 listing library
	listing=$(ldd "$2" 2>/dev/null) || return 0 # static
	# Go's position-independent programs name a loader, and no library, so ldd lists nothing.
	listing+=" $(readelf -l "$2" 2>/dev/null | sed -n 's/.*interpreter: \(.*\)]/\1/p')"
	if grep 'not found' <<<"$listing" >&2; then
		echo "$2 needs libraries that are not installed" >&2
		return 1
	fi
	while read -r library; do
		[ -e "$root$library" ] || install -D -m 755 "$library" "$root$library"
	done < <(grep -oE '[[:space:]](/usr)?/lib[^ ]*' <<<"$listing")
}

# rootfs_foreign_libraries ROOT SYSROOT FILE: the same for another architecture, which ldd cannot
# read. SYSROOT is a folder that tools/image/sysroot made.
rootfs_foreign_libraries() {
	local name library
	while read -r name; do
		[ ! -e "$1/lib/$name" ] || continue
		library=$(find "$2"{,/usr}/lib/*-linux-gnu -maxdepth 1 -name "$name" -print -quit)
		if [ -z "$library" ]; then
			echo "$3 needs $name, which is not in $2" >&2
			return 1
		fi
		install -D -m 755 "$library" "$1/lib/$name"
		# The loader of amd64 is looked for there.
		ln -sfn lib "$1/lib64"
		rootfs_foreign_libraries "$1" "$2" "$library" || return
	done < <(readelf --dynamic "$3" 2>/dev/null | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
}

# rootfs_program ROOT PROGRAM PATH: installs PROGRAM as ROOT/PATH, with its libraries.
rootfs_program() {
	rm -f "$1$3"
	install -D -m 755 "$2" "$1$3"
	rootfs_libraries "$1" "$2"
}

# rootfs_busybox ROOT: installs a shell and the usual commands in /bin.
rootfs_busybox() {
	local applet
	rootfs_program "$1" "$(command -v busybox)" /bin/busybox
	for applet in $(busybox --list); do
		[ -e "$1/bin/$applet" ] || ln -s busybox "$1/bin/$applet"
	done
}
