# shellcheck shell=bash
# An apt with lists and a cache of its own, for packages of another architecture or another release
# of Debian. It needs no root, and leaves this machine's packages alone. Source it.

# apt_open FOLDER ARCHITECTURE [deb|deb-src RELEASE]: the default is this machine's sources.
# Afterwards, apt-get and apt-cache take --config-file FOLDER/apt.conf.
apt_open() {
	apt_folder=$1
	mkdir -p "$apt_folder"/{lists,archives}/partial
	touch "$apt_folder/status"
	cat >"$apt_folder/apt.conf" <<-END
		APT::Architecture "$2";
		APT::Sandbox::User "$(id -un)";
		#clear APT::Architectures;
		#clear APT::Update;
		#clear Acquire::IndexTargets::deb::DEP-11;
		Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
		Acquire::Languages "none";
		Dir::State "$apt_folder";
		Dir::State::status "$apt_folder/status";
		Dir::Cache "$apt_folder";
	END
	[ $# = 2 ] || apt_choose_release "$3" "$4" || return
	# A source that has nothing to do with Debian may fail. If one that matters did, so does the rest.
	apt-get --config-file "$apt_folder/apt.conf" update >"$apt_folder/log" 2>&1 || true
}

# Takes the release from the mirror that this machine's own release comes from.
apt_choose_release() {
	local own mirror
	own=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
	# shellcheck disable=SC2016
	mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $own" \
		"Component: main" | sed -n 1p)
	if [ -z "$mirror" ]; then
		echo "apt has no source for Debian $own, so the mirror for $2 is not known" >&2
		return 1
	fi
	echo "$1 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" \
		>"$apt_folder/sources.list"
	cat >>"$apt_folder/apt.conf" <<-END
		Dir::Etc::sourcelist "$apt_folder/sources.list";
		Dir::Etc::sourceparts "/dev/null";
	END
}

# apt_get ARGUMENT...: prints nothing unless it fails.
apt_get() {
	apt-get --config-file "$apt_folder/apt.conf" --yes "$@" >>"$apt_folder/log" 2>&1 && return
	tail -n 20 "$apt_folder/log" >&2
	return 1
}
