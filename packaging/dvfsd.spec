# build_packages.py lays out the package's files, and defines the macros that name them and the versions.
# The scripts use no macro of systemd's, so that a system without those can build the package too.

# The bundled libraries stay as their makers built them, and offer nothing to other packages.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

Name: dvfsd
Version: %{dvfsd_version}
Release: 1.py%{target_python}
Summary: Energy-saving daemon for NVIDIA GPUs
License: Apache-2.0, with bundled libraries under their own licenses
AutoReqProv: no
Requires: python%{target_python}
Requires(pre): findutils, systemd
Requires(post): systemd
Requires(preun): findutils, python%{target_python}, systemd

%description
dvfsd measures how each job answers a lower clock, and holds the clock that
uses the least energy within a slowdown budget. It starts in observe mode,
which changes nothing on any GPU.

It needs NVIDIA's driver, however that was installed, and waits for it if it
is missing.

%install
cp --archive "%{tree}/." "%{buildroot}"
install -D -m 644 "%{checkout}/systemd/dvfsd.service" "%{buildroot}/usr/lib/systemd/system/dvfsd.service"
install -D -m 644 "%{checkout}/LICENSE" "%{buildroot}/usr/share/licenses/dvfsd/LICENSE"
gzip -9n "%{buildroot}/usr/share/man/man1/dvfsd.1"

# In each script, $1 is the number of dvfsd's packages that will be installed once the change is done.
# /run/systemd/system exists only where systemd runs, and so not in the chroot of a node image.

%pre
# The daemon imports some modules late, so it must stop before its files are replaced. Stopping also has the
# release that made each setting undo it.
if [ "$1" -gt 1 ]; then
    [ ! -d /run/systemd/system ] || systemctl stop dvfsd.service
    [ ! -x /usr/lib/dvfsd/bin/package-steps ] || /usr/lib/dvfsd/bin/package-steps remove-bytecode
fi

%post
set -e
systemd-sysusers dvfsd.conf
if [ "$1" -eq 1 ] && [ "$(systemctl is-enabled dvfsd.service)" != masked ]; then
    systemctl --quiet enable dvfsd.service
fi

%posttrans
# Only now has an upgrade removed the old release's files.
/usr/lib/dvfsd/bin/package-steps set-up
if [ -d /run/systemd/system ] && systemctl daemon-reload && systemctl --quiet is-enabled dvfsd.service; then
    systemctl start dvfsd.service || :
fi

%preun
if [ "$1" -eq 0 ]; then
    [ ! -d /run/systemd/system ] || systemctl stop dvfsd.service
    # If a GPU cannot be restored, rpm keeps the package, and the daemon goes on trying.
    if ! /usr/lib/dvfsd/bin/package-steps restore; then
        [ ! -d /run/systemd/system ] || systemctl start dvfsd.service
        exit 1
    fi
    systemctl --quiet disable dvfsd.service
    /usr/lib/dvfsd/bin/package-steps remove-bytecode
fi

%postun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%files
%dir /etc/dvfsd
%dir /etc/dvfsd/slurm
# The unit gives this file to the group dvfsd.
%config(noreplace) %verify(not mode group) /etc/dvfsd/config.yaml
%config(noreplace) /etc/dvfsd/slurm/*
/usr/bin/dvfsd
/usr/lib/dvfsd
/usr/lib/systemd/system/dvfsd.service
/usr/lib/sysusers.d/dvfsd.conf
/usr/share/bash-completion/completions/dvfsd
%doc /usr/share/doc/dvfsd
%doc /usr/share/man/man1/dvfsd.1.gz
%license /usr/share/licenses/dvfsd
