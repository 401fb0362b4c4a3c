// Asmgen writes the amd64 assembly of packages xts and sig. It is a module of
// its own so that the library does not depend on avo. Run it with go generate
// in those packages.
package main

import (
	"flag"
	"log"

	"github.com/mmcloughlin/avo/build"
)

func main() {
	kernels := flag.String("kernels", "", "what to generate: xts or crc")
	flag.Parse()
	build.ConstraintExpr("!purego")
	switch *kernels {
	case "xts":
		generateXTS()
	case "crc":
		generateCRC()
	default:
		log.Fatalf("-kernels is %q, want xts or crc", *kernels)
	}
	build.Generate()
}
