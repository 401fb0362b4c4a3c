// Package programs tests the drop-in libraries with other people's programs,
// from Debian's packages. It needs root, to give each test a network namespace,
// and runs the programs as an ordinary user:
//
//	go test -tags programs ./dropin/programs
package programs
