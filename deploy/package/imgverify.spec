# scripts/pack defines the macros that start with iv_.
Name: imgverify
Version: %{iv_version}
Release: 1
Summary: %{iv_summary}
License: Apache-2.0
AutoReqProv: no

# The program is stripped already, and may be of another architecture.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

%description
%{iv_description}

%install
cp -a %{iv_tree}/. %{buildroot}

%post -f %{iv_scripts}/postinst

%preun -f %{iv_scripts}/prerm

%postun -f %{iv_scripts}/postrm

%files
%config(noreplace) /etc/default/imgverify
/usr/bin/*
/usr/lib/systemd/*/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
/usr/share/man/man1/*
/usr/share/doc/imgverify
